"""Leaves each rank one run of elements of each tensor, which is what the core publishes.

The core plans who sends what. This file only moves the bytes.
"""

import json
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import tensor as dtensor

from weightpulse import _core
from weightpulse._devices.bits import as_integers
from weightpulse._errors import InvalidArgument
from weightpulse._modules import dtensors, zero
from weightpulse._publish.batches import Ranks, Result
from weightpulse._publish.plan import Plan
from weightpulse._tensors.borrowed import (
    Borrowed,
    TensorSpec,
    Weights,
    check_has_memory,
    dtype_name,
    stored_shape,
)
from weightpulse._tensors.decoded import torch_dtype_and_shape
from weightpulse._tensors.placements import Placed, PlacementSpec, Shard, row_major
from weightpulse.torch._group import Group


class ShardedRanks(Ranks):
    def __init__(self, group: Group, checks_replicas: bool, threads: int | None) -> None:
        self._group, self._threads = group, threads
        self.group, self.checks_replicas = group.native, bool(checks_replicas)

    def together(self, work: Callable[[], Result]) -> Result:
        return self._group.together(work)

    def exchange(self, own: bytes) -> list[bytes]:
        return self._group.native.exchange(own)

    def has_boxes(self, weights: Weights) -> bool:
        return any(map(_is_boxed, weights.values()))

    def reshard(self, given: Iterable[Weights], plan: Plan, is_lasting: bool) -> Iterator[Weights]:
        """Ranks may yield different tensors, so they can meet to trade boxes only at the end.

        If the caller's memory does not last for the whole step (`is_lasting`), a box that is
        already a run is yielded at once, and other boxes are copied.
        """
        waiting: dict[str, Any] = {}
        published: dict[str, TensorSpec] = {}
        for batch in given:
            ready: dict[str, Any] = {}
            for name, value in batch.items():
                if name in waiting or name in published:
                    advice = "; give its Shards as a list" if _is_boxed(value) else ""
                    raise InvalidArgument(f'the name "{name}" appears twice{advice}')
                if isinstance(value, dtensor.DTensor) and not dtensors.is_by_rows(value):
                    if value.device_mesh.get_coordinate() is not None:
                        waiting[name] = value.detach() if is_lasting else value.detach().clone()
                elif not _is_boxed(value):
                    ready |= _own_run(name, value)
                elif _is_run(placed := _placed(name, value, copies=False)) and not is_lasting:
                    ready[name], published[name] = _as_run(placed), _without_memory(name, placed)
                else:
                    waiting[name] = _placed(name, value, copies=not is_lasting)
            yield ready
        yield from self._trade(waiting, list(published.values()), plan)

    def _trade(
        self, waiting: dict[str, Any], published: list[TensorSpec], plan: Plan
    ) -> Iterator[Weights]:
        irregular = {}
        for name in [name for name, value in waiting.items() if not isinstance(value, Placed)]:
            tensor = waiting.pop(name)
            if all(type(each) in (dtensor.Shard, dtensor.Replicate) for each in tensor.placements):
                own = Shard(tensor.to_local(), tensor.shape, dtensors.local_offset(tensor))
                waiting[name] = _placed(name, own, copies=False)
            else:
                irregular[name] = tensor
        for name, tensor in _redistributed(self._group, irregular):
            yield _own_run(name, tensor)

        borrowed = Borrowed(waiting, writable=False)
        compare_as = plan.cast if plan.is_first or self.checks_replicas else None
        execution = _core.Execution(threads=self._threads)
        trades = self._group.native.plan_resharding(
            borrowed.tensors + published, compare_as, execution
        )
        del borrowed
        for trade in trades:
            yield self._all_to_all(trade, waiting.pop(trade["tensor"]["name"], None))
        yield {name: _as_run(placed) for name, placed in waiting.items()}

    def _all_to_all(self, trade: dict[str, Any], own: Placed | None) -> Weights:
        dtype, shape = torch_dtype_and_shape(trade["tensor"])
        boxes = [box.tensor for box in own.boxes] if own else []
        device = boxes[0].device if boxes else None
        rows = torch.empty((trade["rows"], *shape[1:]), dtype=dtype, device=device)
        outgoing = [(rank, _part(boxes[box], *place)) for rank, box, *place in trade["sends"]]
        incoming = [(rank, _part(rows, *place)) for rank, _, *place in trade["receives"]]
        if trade["needs_all_to_all"]:
            self._group.transport.all_to_all(outgoing, incoming, lambda: self.exchange(b""))
        else:
            for (_, source), (_, target) in zip(outgoing, incoming, strict=True):
                as_integers(target).copy_(as_integers(source))
        start = trade["first_row"] * math.prod(shape[1:])
        return {trade["tensor"]["name"]: Placed.run(rows, shape, start)} if len(rows) else {}


def _is_boxed(value: object) -> bool:
    first = value[0] if isinstance(value, (list, tuple)) and value else value
    return isinstance(first, Shard)


def _own_run(name: str, value: Any) -> dict[str, Any]:
    """Take this rank's run of a ZeRO-3 parameter, or of a DTensor that is sharded by rows.

    Any other value passes unchanged.
    """
    if zero.is_stand_in(value):
        return {name: run} if (run := zero.own_run(value)) else {}
    if not isinstance(value, dtensor.DTensor):
        return {name: value}
    if value.device_mesh.get_coordinate() is None:
        return {}
    local = value.to_local().detach()
    return {name: Placed.run(local, value.shape, dtensors.first_element(value))}


def _placed(name: str, value: Shard | Sequence[Shard], *, copies: bool) -> Placed:
    try:
        boxes = [_checked(each) for each in ([value] if isinstance(value, Shard) else value)]
        first = boxes[0]
        if any((box.shape, box.dtype) != (first.shape, first.dtype) for box in boxes):
            raise InvalidArgument("has Shards of several shapes or dtypes")
    except InvalidArgument as error:
        raise InvalidArgument(f'tensor "{name}" {error}') from None
    held = [box for box in boxes if box.tensor.numel()]
    moved = [
        Shard(b.tensor.to(held[0].tensor.device, copy=copies), b.shape, b.offset) for b in held
    ]
    return Placed(tuple(first.shape), first.dtype, moved)


def _checked(shard: object) -> Shard:
    """Return the shard with as many dimensions as the whole tensor."""
    if not isinstance(shard, Shard) or not isinstance(shard.tensor, torch.Tensor):
        raise InvalidArgument("must be made of Shards of torch tensors")
    check_has_memory(shard.tensor)
    try:
        shape, offset = (tuple(map(operator.index, v)) for v in (shard.shape, shard.offset))
    except TypeError:
        raise InvalidArgument("needs a shape and an offset that list integers") from None
    size = (1,) * (len(shape) - shard.tensor.ndim) + tuple(shard.tensor.shape)
    is_inside = all(0 <= at <= end - n for at, n, end in zip(offset, size, shape, strict=False))
    if not len(offset) == len(size) == len(shape) or not (is_inside or 0 in size):
        raise InvalidArgument(f"of shape {shape} has no box of {size} at {offset}")
    return Shard(shard.tensor.detach().resolve_conj().resolve_neg().view(size), shape, offset)


def _is_run(placed: Placed) -> bool:
    """Whether `placed` is one run of elements, which for a matrix means whole rows.

    This must agree with `is_run` in the core's resharding.cc.
    """
    if len(placed.boxes) != 1:
        return False
    size = tuple(placed.boxes[0].tensor.shape)
    first = next((axis for axis, n in enumerate(size) if n != 1), len(size))
    whole_from = max(1, min(first + 1, len(size) - 1))
    return size[whole_from:] == placed.shape[whole_from:]


def _as_run(placed: Placed) -> Placed:
    if not placed.boxes:
        return Placed.run(torch.empty(0, dtype=placed.dtype), placed.shape, 0)
    (box,) = placed.boxes
    start = sum(map(operator.mul, box.offset, row_major(placed.shape)))
    return Placed.run(box.tensor, placed.shape, start)


def _without_memory(name: str, placed: Placed) -> TensorSpec:
    boxes = [PlacementSpec(name, box.offset, box.tensor.shape, 0) for box in placed.boxes]
    return TensorSpec(name, dtype_name(placed.dtype), stored_shape(placed), boxes)


def _part(tensor: torch.Tensor, offset: list[int], shape: list[int]) -> torch.Tensor:
    return tensor[tuple(slice(at, at + n) for at, n in zip(offset, shape, strict=True))]


def _redistributed(group: Group, tensors: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Have torch shard by rows the DTensors that are no plain boxes, such as partial sums.

    A tensor is redistributed only once every rank of its mesh is sure to join the collective.
    """
    own = {
        name: [tuple(t.shape), str(t.placements), t.device_mesh.mesh.flatten().tolist()]
        for name, t in tensors.items()
    }
    message = json.dumps([dist.get_rank(), own]).encode() if own else b""
    layouts = dict(json.loads(each) for each in group.native.exchange(message) if each)
    for of_rank in layouts.values():
        for name, layout in of_rank.items():
            if odd := [rank for rank in layout[-1] if layouts.get(rank, {}).get(name) != layout]:
                raise InvalidArgument(
                    f'rank {odd[0]} is in the mesh of "{name}", but does not give it alike'
                )
    for name in sorted({name for of_rank in layouts.values() for name in of_rank}):
        tensor = tensors.get(name)
        if tensor is not None:
            # A failure inside torch's collective cannot be announced, so memory is tried first.
            torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
        group.native.exchange(b"")
        if tensor is not None:
            mesh, by_rows = (
                tensor.device_mesh,
                dtensor.Shard(0) if tensor.ndim else dtensor.Replicate(),
            )
            # The new shard may be a view of the whole gathered tensor, which the clone frees.
            yield name, tensor.redistribute(mesh, [by_rows] * mesh.ndim).clone()
