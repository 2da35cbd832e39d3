"""Describes a rank's tensors and DTensors to the core as shards."""

import json
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate, Shard

from weightpulse._errors import InvalidArgument
from weightpulse._modules import zero
from weightpulse._modules.ranks import Span, first_row, is_by_rows
from weightpulse._tensors.borrowed import Borrowed, Description, Weights, stored_shape
from weightpulse.torch._group import Group


class Shards:
    """Each of `tensors` has the shape of the whole, and the memory of the shard at its offset."""

    def __init__(self, weights: Weights) -> None:
        local = {
            name: t.to_local() if isinstance(t, DTensor) else t.local if isinstance(t, Span) else t
            for name, t in weights.items()
        }
        self._borrowed = Borrowed(local, writable=False)
        self.tensors: list[Description] = []
        self.offsets: list[int] = []
        for name, dtype, shape, address, size, device in self._borrowed.tensors:
            whole, offset = weights[name], 0
            if isinstance(whole, Span):
                offset = whole.start * size // whole.local.numel()
            elif isinstance(whole, DTensor) and size and shape:
                offset = first_row(whole) * size // shape[0]
            is_shard = isinstance(whole, (DTensor, Span))
            self.tensors.append(
                (name, dtype, stored_shape(whole) if is_shard else shape, address, size, device)
            )
            self.offsets.append(offset)


def split_by_placement(weights: Weights) -> tuple[dict[str, Any], dict[str, DTensor]]:
    """Return the tensors of which this rank holds one range of bytes, and its other ones."""
    held: dict[str, Any] = {
        name: t.detach() if isinstance(t, DTensor) else t
        for name, t in weights.items()
        if not isinstance(t, DTensor) or t.device_mesh.get_coordinate() is not None
    }
    for name in [name for name, t in held.items() if zero.is_stand_in(t)]:
        if span := zero.own_span(held.pop(name)):
            held[name] = span
    others = {name: t for name, t in held.items() if isinstance(t, DTensor) and not is_by_rows(t)}
    return {name: t for name, t in held.items() if name not in others}, others


def shard_by_rows(group: Group, tensors: dict[str, DTensor]) -> dict[str, DTensor]:
    """Reshard these one at a time, each once it is sure that every rank will join."""
    own = {
        name: [tuple(t.shape), str(t.placements), t.device_mesh.mesh.flatten().tolist()]
        for name, t in tensors.items()
    }
    message = json.dumps([dist.get_rank(), own]).encode() if own else b""
    plans = dict(json.loads(each) for each in group.native.exchange(message) if each)
    for plan in plans.values():
        for name, layout in plan.items():
            if odd := [rank for rank in layout[-1] if plans.get(rank, {}).get(name) != layout]:
                raise InvalidArgument(
                    f'rank {odd[0]} is in the mesh of "{name}", but does not give it alike'
                )
    result: dict[str, Any] = {}
    for name in sorted({name for plan in plans.values() for name in plan}):
        tensor = tensors.get(name)
        if tensor is not None:
            # A failure inside torch's collective cannot be announced, so memory is tried first.
            torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
        group.native.exchange(b"")
        if tensor is not None:
            mesh = tensor.device_mesh
            rows = tensor.redistribute(mesh, [Shard(0) if tensor.ndim else Replicate()] * mesh.ndim)
            result[name] = rows.clone()  # Its shard may be a view of all that was gathered.
    return result
