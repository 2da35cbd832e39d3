"""Where a checkpoint's tensors lie within a module's. docs/format.md has the JSON."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from weightpulse._devices.bits import as_integers
from weightpulse._errors import CorruptData
from weightpulse._tensors.borrowed import Strided, stored_shape

Shape = tuple[int, ...]


def row_major(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _is_row_major(size: Shape, stride: Shape) -> bool:
    return all(n == 1 or a == b for n, a, b in zip(size, stride, row_major(size), strict=True))


def _strided(tensor: torch.Tensor, size: Shape, stride: Shape, offset: int) -> torch.Tensor:
    return tensor.as_strided(size, stride, tensor.storage_offset() + offset)


class Box(NamedTuple):
    """Elements that a tensor in memory and one on the wire share. Both count as row-major."""

    memory: str
    size: Shape
    stride: Shape
    offset: int
    wire_stride: Shape
    wire_offset: int

    def in_memory(self, tensor: torch.Tensor) -> torch.Tensor:
        return _strided(tensor, self.size, self.stride, self.offset)

    def on_wire(self, tensor: torch.Tensor) -> torch.Tensor:
        return _strided(tensor, self.size, self.wire_stride, self.wire_offset)

    def lies_within(self, memory: Shape, wire: Shape) -> bool:
        def fits(stride: Shape, offset: int, shape: Shape) -> bool:
            last = offset + sum((n - 1) * step for n, step in zip(self.size, stride, strict=True))
            return min((offset, *stride)) >= 0 and (0 in self.size or last < math.prod(shape))

        return fits(self.stride, self.offset, memory) and fits(
            self.wire_stride, self.wire_offset, wire
        )


@dataclass
class Wire:
    """A tensor on the wire. What no box covers is zero."""

    shape: Shape
    boxes: list[Box]

    def __post_init__(self) -> None:
        box = self.boxes[0]
        self.is_one_box = (
            len(self.boxes) == 1
            and math.prod(box.size) == math.prod(self.shape)
            and _is_row_major(box.size, box.wire_stride)
        )
        self.is_view = self.is_one_box and _is_row_major(box.size, box.stride)

    @staticmethod
    def whole(name: str, shape: Shape) -> Wire:
        return Wire(shape, [Box(name, shape, row_major(shape), 0, row_major(shape), 0)])

    def strided(self, places: list[tuple[Box, torch.Tensor]]) -> Strided | None:
        """Return None unless views of the boxes' tensors, all alike, hold each element once."""
        first, views = places[0][1], []
        for box, tensor in places:
            if (tensor.dtype, tensor.device) != (first.dtype, first.device):
                return None
            if tensor.is_conj() or tensor.is_neg() or not tensor.numel():
                return None
            if tensor.is_contiguous():
                views.append((box.in_memory(tensor.detach()), box.wire_offset, box.wire_stride))
            elif self.is_view and self.shape == tensor.shape:
                views.append((tensor.detach(), 0, row_major(self.shape)))
            else:
                return None
        elements = sum(view.numel() for view, *_ in views)
        if len(places) != len(self.boxes) or elements != math.prod(self.shape):
            return None
        return Strided(stored_shape(first.new_empty(self.shape, device="meta")), views)

    def read(self, get: Callable[[str], torch.Tensor]) -> torch.Tensor:
        """Return a view of the tensors that `get` gives if there is one, and else a copy."""
        first = get(self.boxes[0].memory)
        if self.is_view and first.shape == self.shape:
            return first
        if self.is_one_box:
            return self.boxes[0].in_memory(first.detach().contiguous()).reshape(self.shape)
        out = first.new_zeros(self.shape)
        for box in self.boxes:
            source = (first if box is self.boxes[0] else get(box.memory)).detach().contiguous()
            as_integers(box.on_wire(out)).copy_(as_integers(box.in_memory(source.to(out.dtype))))
        return out


@dataclass
class Views:
    """A tensor in memory that is not among the `shapes` travels as it is, under its own name."""

    shapes: dict[str, Shape] = field(default_factory=dict)
    twins: dict[str, str] = field(default_factory=dict)
    wires: dict[str, Wire] = field(default_factory=dict)

    def dumps(self) -> str:
        if not self.shapes:
            return ""
        wires = {name: [wire.shape, wire.boxes] for name, wire in self.wires.items()}
        fields = {"shapes": self.shapes, "twins": self.twins, "tensors": wires}
        return json.dumps(fields, separators=(",", ":"))

    @staticmethod
    def parse(text: bytes) -> Views:
        def box_of(fields: list[Any]) -> Box:
            return Box(*(tuple(each) if isinstance(each, list) else each for each in fields))  # type: ignore[arg-type]

        try:
            fields = json.loads(text or "{}")
            views = Views(
                {name: tuple(shape) for name, shape in fields.get("shapes", {}).items()},
                dict(fields.get("twins", {})),
                {
                    name: Wire(tuple(shape), [box_of(each) for each in boxes])
                    for name, (shape, boxes) in fields.get("tensors", {}).items()
                },
            )
            if all(
                box.lies_within(views.shapes[box.memory], wire.shape)
                for wire in views.wires.values()
                for box in wire.boxes
            ):
                return views
        except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
            raise CorruptData(f"the stream's views are damaged: {error!r}") from None
        raise CorruptData("the stream's views reach beyond their tensors")

    def fits(self, tensors: Mapping[str, Any]) -> bool:
        """Whether `tensors` has all that the boxes lie in."""
        used = {box.memory for wire in self.wires.values() for box in wire.boxes}
        return used <= tensors.keys() and all(
            tensors[name].shape == self.shapes[name]
            for name in (used | self.twins.keys()) & tensors.keys() & self.shapes.keys()
        )

    def all_wires(self, tensors: Mapping[str, Any]) -> dict[str, Wire]:
        """Those that travel as they are too, all in the order of `tensors`."""
        wires = {
            name: Wire.whole(name, tuple(tensor.shape))
            for name, tensor in tensors.items()
            if name not in self.shapes
        } | self.wires
        order = {name: number for number, name in enumerate(tensors)}
        return dict(sorted(wires.items(), key=lambda item: order[item[1].boxes[0].memory]))

    def wire_shapes(self, tensors: Mapping[str, Any]) -> dict[str, Shape]:
        return {
            name: stored_shape(tensor)
            for name, tensor in tensors.items()
            if name not in self.shapes
        } | {name: wire.shape for name, wire in self.wires.items()}

    def owners(self, wires: Mapping[str, Wire]) -> dict[str, list[str]]:
        """For each tensor on the wire, those in memory that hold some of it."""
        held = {
            name: dict.fromkeys(box.memory for box in wire.boxes) for name, wire in wires.items()
        }
        return {
            name: [*own, *(twin for twin, first in self.twins.items() if first in own)]
            for name, own in held.items()
        }
