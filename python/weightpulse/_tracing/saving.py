"""Finds out where saving a module puts each element, by saving meta tensors."""

import collections
import math
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from weightpulse._errors import InvalidArgument
from weightpulse._tensors.placements import row_major
from weightpulse._tracing.state import storage_of
from weightpulse._tracing.views import Box, SavedTensor, Tensors, Views

Convert = Callable[[Tensors], Tensors]


class Untraceable(InvalidArgument):
    """Saving the model does more than move its elements."""

    def __init__(self, what: str) -> None:
        super().__init__(f"{what}; save the model, and publish that folder")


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
    meta_tensors = {
        n: torch.empty(t.shape, dtype=t.dtype, device="meta") for n, t in tensors.items()
    }
    names = {storage_of(meta): name for name, meta in meta_tensors.items()}
    try:
        with _Watch(meta_tensors) as watch:
            made = convert(dict(meta_tensors))
    except (AttributeError, LookupError, RuntimeError, ValueError) as error:
        raise Untraceable(f"the way that this model is saved cannot be traced ({error})") from error

    saved_tensors: dict[str, SavedTensor] = {}
    tangled: list[tuple[set[str], list[str]]] = []
    for name, tensor in made.items():
        sources = watch.sources[storage_of(tensor)]
        if not sources or any(meta_tensors[each].dtype != tensor.dtype for each in sources):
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
            saved_tensors[name] = SavedTensor(tuple(tensor.shape), [box])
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
        saved_tensors |= _by_numbers(
            {name: meta_tensors[name] for name in sorted(sources)}, group, convert
        )

    uses = collections.Counter(
        box.memory for saved in saved_tensors.values() for box in saved.boxes
    )
    plain = {
        name
        for name, saved in saved_tensors.items()
        if saved.is_view
        and saved.boxes[0].memory == name
        and uses[name] == 1
        and meta_tensors[name].shape == saved.shape
    }
    return Views(
        {name: tuple(meta.shape) for name, meta in meta_tensors.items() if name not in plain},
        saved_tensors={name: saved for name, saved in saved_tensors.items() if name not in plain},
    )


def _by_numbers(
    meta_tensors: Tensors, wanted: list[str], convert: Convert
) -> dict[str, SavedTensor]:
    """Find boxes by converting tensors whose elements are numbered from 1. Padding shows as 0."""
    starts, end = {}, 1
    for name, meta in meta_tensors.items():
        starts[name], end = end, end + meta.numel()
    made = convert(
        {
            n: torch.arange(starts[n], starts[n] + t.numel(), device="cpu").view(t.shape)
            for n, t in meta_tensors.items()
        }
    )
    saved_tensors = {}
    for name in wanted:
        numbers = made[name].reshape(-1)
        boxes = []
        for memory, start in starts.items():
            (at,) = ((numbers >= start) & (numbers < start + meta_tensors[memory].numel())).nonzero(
                as_tuple=True
            )
            if len(at):
                boxes.append(_box_of(memory, torch.stack([numbers[at] - start, at])))
        found = [box for box in boxes if box]
        if not found or sum(math.prod(box.size) for box in found) != numbers.count_nonzero():
            raise Untraceable(f'saving makes tensor "{name}" in a way that no strides describe')
        saved_tensors[name] = SavedTensor(tuple(made[name].shape), found)
    return saved_tensors


def _box_of(memory: str, places: torch.Tensor) -> Box | None:
    """Return the box that has these elements, or None if no strides describe them.

    `places` has two rows: the elements' positions in memory, and in the checkpoint's tensor. The
    axes are found from the last to the first.
    """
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
    offset, saved_offset = places[:, 0].tolist()
    return Box(
        memory,
        tuple(size),
        tuple(s[0] for s in steps),
        offset,
        tuple(s[1] for s in steps),
        saved_offset,
    )
