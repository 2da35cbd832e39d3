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
from weightpulse._tensors.borrowed import stored_shape
from weightpulse._tensors.placements import Placed, Shape, Shard, row_major
from weightpulse._tracing.solver import boxes_of, shape_for

Tensors = dict[str, torch.Tensor]


def _is_row_major(size: Shape, stride: Shape) -> bool:
    return all(n == 1 or a == b for n, a, b in zip(size, stride, row_major(size), strict=True))


def _strided(tensor: torch.Tensor, size: Shape, stride: Shape, offset: int) -> torch.Tensor:
    return tensor.as_strided(size, stride, tensor.storage_offset() + offset)


class Box(NamedTuple):
    """Elements that a module's tensor, named `memory`, shares with a checkpoint's tensor.

    Strides and offsets count elements, as if both tensors were row-major.
    """

    memory: str
    size: Shape
    stride: Shape
    offset: int
    saved_stride: Shape
    saved_offset: int

    def in_memory(self, tensor: torch.Tensor) -> torch.Tensor:
        return _strided(tensor, self.size, self.stride, self.offset)

    def in_saved(self, tensor: torch.Tensor) -> torch.Tensor:
        return _strided(tensor, self.size, self.saved_stride, self.saved_offset)

    def lies_within(self, memory: Shape, saved: Shape) -> bool:
        def fits(stride: Shape, offset: int, shape: Shape) -> bool:
            last = offset + sum((n - 1) * step for n, step in zip(self.size, stride, strict=True))
            return min((offset, *stride)) >= 0 and (0 in self.size or last < math.prod(shape))

        return fits(self.stride, self.offset, memory) and fits(
            self.saved_stride, self.saved_offset, saved
        )


@dataclass
class SavedTensor:
    """A checkpoint's tensor, made of boxes of a module's. Elements that no box covers are zero."""

    shape: Shape
    boxes: list[Box]

    def __post_init__(self) -> None:
        box = self.boxes[0]
        self.is_one_box = (
            len(self.boxes) == 1
            and math.prod(box.size) == math.prod(self.shape)
            and _is_row_major(box.size, box.saved_stride)
        )
        self.is_view = self.is_one_box and _is_row_major(box.size, box.stride)

    @staticmethod
    def whole(name: str, shape: Shape) -> SavedTensor:
        return SavedTensor(shape, [Box(name, shape, row_major(shape), 0, row_major(shape), 0)])

    def placed(self, places: list[tuple[Box, torch.Tensor]]) -> Placed | None:
        """Return this tensor as views of the tensors in `places`, which pairs each with its box.

        Returns None unless the views have one dtype and device, and hold each element once.
        """
        first, views = places[0][1], []
        for box, tensor in places:
            if (tensor.dtype, tensor.device) != (first.dtype, first.device):
                return None
            if tensor.is_conj() or tensor.is_neg() or not tensor.numel():
                return None
            if tensor.is_contiguous():
                views.append(box.in_memory(tensor.detach()))
            elif self.is_view and self.shape == tensor.shape:
                views.append(tensor.detach())
            else:
                return None
        if len(places) != len(self.boxes) or sum(map(torch.numel, views)) != math.prod(self.shape):
            return None
        if self.is_one_box:
            (view,) = views
            return Placed(self.shape, first.dtype, [Shard(view, view.shape, (0,) * view.ndim)])
        whole = torch.empty(self.shape, device="meta")
        sources = [box.in_saved(whole) for box, _ in places]
        shape, shards = shape_for(sources, self.shape), []
        for source, view in zip(sources, views, strict=True):
            if (solved := boxes_of(source, shape, view)) is None:
                return None
            shards += [Shard(part, shape, offset) for offset, part in solved]
        return Placed(self.shape, first.dtype, shards)

    def read(self, get: Callable[[str], torch.Tensor]) -> torch.Tensor:
        """Return this tensor: a view of the module's if possible, else a copy.

        `get` looks up a tensor of the module by name.
        """
        first = get(self.boxes[0].memory)
        if self.is_view and first.shape == self.shape:
            return first
        if self.is_one_box:
            return self.boxes[0].in_memory(first.detach().contiguous()).reshape(self.shape)
        out = first.new_zeros(self.shape)
        for box in self.boxes:
            source = (first if box is self.boxes[0] else get(box.memory)).detach().contiguous()
            as_integers(box.in_saved(out)).copy_(as_integers(box.in_memory(source.to(out.dtype))))
        return out


@dataclass
class Views:
    """How a module's tensors become a checkpoint's.

    A module's tensor that is not in `shapes` is published as it is, under its own name.
    An adapter's views also have the digests of its `base` model.
    """

    shapes: dict[str, Shape] = field(default_factory=dict)
    tied: dict[str, str] = field(default_factory=dict)
    saved_tensors: dict[str, SavedTensor] = field(default_factory=dict)
    base: list[str] = field(default_factory=list)

    def dumps(self) -> str:
        if not self.shapes:
            return ""
        saved_tensors = {
            name: [saved.shape, saved.boxes] for name, saved in self.saved_tensors.items()
        }
        fields = {"shapes": self.shapes, "twins": self.tied, "tensors": saved_tensors}
        return json.dumps(
            fields | ({"base": self.base} if self.base else {}), separators=(",", ":")
        )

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
                    name: SavedTensor(tuple(shape), [box_of(each) for each in boxes])
                    for name, (shape, boxes) in fields.get("tensors", {}).items()
                },
                list(map(str, fields.get("base", ()))),
            )
            if all(
                box.lies_within(views.shapes[box.memory], saved.shape)
                for saved in views.saved_tensors.values()
                for box in saved.boxes
            ):
                return views
        except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
            raise CorruptData(f"the stream's views are damaged: {error!r}") from None
        raise CorruptData("the stream's views reach beyond their tensors")

    def fits(self, tensors: Mapping[str, Any]) -> bool:
        """Whether `tensors` has every tensor that the boxes lie in, with the right shape."""
        used = {box.memory for saved in self.saved_tensors.values() for box in saved.boxes}
        return used <= tensors.keys() and all(
            tensors[name].shape == self.shapes[name]
            for name in (used | self.tied.keys()) & tensors.keys() & self.shapes.keys()
        )

    def all_saved(self, tensors: Mapping[str, Any]) -> dict[str, SavedTensor]:
        """Return every tensor of the checkpoint, converted or not, in the order of `tensors`."""
        saved_tensors = {
            name: SavedTensor.whole(name, tuple(tensor.shape))
            for name, tensor in tensors.items()
            if name not in self.shapes
        } | self.saved_tensors
        order = {name: number for number, name in enumerate(tensors)}
        return dict(sorted(saved_tensors.items(), key=lambda item: order[item[1].boxes[0].memory]))

    def saved_shapes(self, tensors: Mapping[str, Any]) -> dict[str, Shape]:
        return {
            name: stored_shape(tensor)
            for name, tensor in tensors.items()
            if name not in self.shapes
        } | {name: saved.shape for name, saved in self.saved_tensors.items()}

    def owners(self, saved_tensors: Mapping[str, SavedTensor]) -> dict[str, list[str]]:
        """For each tensor of the checkpoint, name the module's tensors that hold some of it."""
        held = {
            name: dict.fromkeys(box.memory for box in saved.boxes)
            for name, saved in saved_tensors.items()
        }
        return {
            name: [*own, *(other for other, first in self.tied.items() if first in own)]
            for name, own in held.items()
        }
