"""Finds out what a conversion does, by running it on tensors that have no elements."""

import collections
import math
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from weightpulse._errors import InvalidArgument
from weightpulse._modules.live import Tensors
from weightpulse._modules.views import Box, Views, Wire, row_major

Convert = Callable[[Tensors], Tensors]


class Untraceable(InvalidArgument):
    """Saving the model does more than move its elements."""

    def __init__(self, what: str) -> None:
        super().__init__(f"{what}; save the model, and publish that folder")


def storage_of(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


class _Watch(TorchFunctionMode):
    """Notes where each storage's elements come from, and leaves out copies that change no index."""

    def __init__(self, tensors: Tensors) -> None:
        super().__init__()
        self.sources = collections.defaultdict(
            set, {storage_of(t): {n} for n, t in tensors.items()}
        )
        self.copied: dict[int, torch.Tensor] = {}
        self._alive: list[object] = []

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        given = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        if not any(each.is_meta for each in given):
            return func(*args, **kwargs or {})
        if func in (torch.Tensor.contiguous, torch.Tensor.clone):
            return args[0]
        if func is torch.Tensor.view and not isinstance(args[-1], torch.dtype):
            func = torch.Tensor.reshape
        result = func(*args, **kwargs or {})
        for made in tree_leaves(result):
            if not isinstance(made, torch.Tensor) or storage_of(made) in self.sources:
                continue
            self._alive.append(made)
            self.sources[storage_of(made)].update(*(self.sources[storage_of(t)] for t in given))
            if func in (torch.Tensor.reshape, torch.Tensor.flatten):
                self.copied[storage_of(made)] = args[0]
        return result


def trace(tensors: Tensors, convert: Convert) -> Views:
    """Return the views that give what `convert` would make of `tensors`."""
    blanks = {n: torch.empty(t.shape, dtype=t.dtype, device="meta") for n, t in tensors.items()}
    names = {storage_of(blank): name for name, blank in blanks.items()}
    try:
        with _Watch(blanks) as watch:
            made = convert(dict(blanks))
    except (AttributeError, LookupError, RuntimeError, ValueError) as error:
        raise Untraceable(f"the way that this model is saved cannot be traced ({error})") from error

    wires: dict[str, Wire] = {}
    tangled: list[tuple[set[str], list[str]]] = []
    for name, tensor in made.items():
        sources = watch.sources[storage_of(tensor)]
        if not sources or any(blanks[each].dtype != tensor.dtype for each in sources):
            raise Untraceable(f'saving computes tensor "{name}", which the model does not hold')
        view = watch.copied.get(storage_of(tensor), tensor)
        if view.numel() != tensor.numel() or not tensor.is_contiguous():
            view = tensor
        if storage_of(view) in names and not view._version:
            size = tuple(view.shape)
            box = Box(
                names[storage_of(view)],
                size,
                view.stride(),
                int(view.storage_offset()),
                row_major(size),
                0,
            )
            wires[name] = Wire(tuple(tensor.shape), [box])
            continue
        joined = [group for group in tangled if group[0] & sources]
        tangled = [group for group in tangled if not group[0] & sources]
        tangled.append(
            (
                sources.union(*(group[0] for group in joined)),
                [name, *(n for group in joined for n in group[1])],
            )
        )
    for sources, group in tangled:
        wires |= _by_numbers({name: blanks[name] for name in sorted(sources)}, group, convert)

    uses = collections.Counter(box.memory for wire in wires.values() for box in wire.boxes)
    plain = {
        name
        for name, wire in wires.items()
        if wire.is_view
        and wire.boxes[0].memory == name
        and uses[name] == 1
        and blanks[name].shape == wire.shape
    }
    return Views(
        {name: tuple(blank.shape) for name, blank in blanks.items() if name not in plain},
        wires={name: wire for name, wire in wires.items() if name not in plain},
    )


def _by_numbers(blanks: Tensors, wanted: list[str], convert: Convert) -> dict[str, Wire]:
    """Convert tensors whose elements are their own numbers. Padding shows as 0."""
    starts, end = {}, 1
    for name, blank in blanks.items():
        starts[name], end = end, end + blank.numel()
    made = convert(
        {
            n: torch.arange(starts[n], starts[n] + t.numel(), device="cpu").view(t.shape)
            for n, t in blanks.items()
        }
    )
    wires = {}
    for name in wanted:
        numbers = made[name].reshape(-1)
        boxes = []
        for memory, start in starts.items():
            (at,) = ((numbers >= start) & (numbers < start + blanks[memory].numel())).nonzero(
                as_tuple=True
            )
            if len(at):
                boxes.append(_box_of(memory, torch.stack([numbers[at] - start, at])))
        found = [box for box in boxes if box]
        if not found or sum(math.prod(box.size) for box in found) != numbers.count_nonzero():
            raise Untraceable(f'saving makes tensor "{name}" in a way that no strides describe')
        wires[name] = Wire(tuple(made[name].shape), found)
    return wires


def _box_of(memory: str, places: torch.Tensor) -> Box | None:
    """`places` has a row for memory and one for the wire. Axes are peeled off from the last."""
    size: list[int] = []
    steps: list[list[int]] = []
    while (count := places.shape[1]) > 1:
        step = places[:, 1:2] - places[:, :1]
        breaks = (places.diff() != step).any(0)
        run = int(breaks.byte().argmax()) + 1 if breaks.any() else count
        if (
            count % run
            or (step < 0).any()
            or (places.reshape(2, -1, run).diff() != step[..., None]).any()
        ):
            return None
        size.insert(0, run)
        steps.insert(0, step.view(-1).tolist())
        places = places[:, ::run]
    offset, wire_offset = places[:, 0].tolist()
    return Box(
        memory,
        tuple(size),
        tuple(s[0] for s in steps),
        offset,
        tuple(s[1] for s in steps),
        wire_offset,
    )
