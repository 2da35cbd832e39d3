"""The parameters of DeepSpeed ZeRO-3, of which each rank holds one run of elements."""

from typing import Any

import torch
import torch.distributed as dist

from weightpulse._errors import InvalidArgument
from weightpulse._hooks import deepspeed
from weightpulse._tensors.placements import Placed
from weightpulse._tracing.views import SavedTensor


def with_stand_ins(tensors: dict[str, Any]) -> dict[str, Any]:
    """Put a meta tensor of the whole shape in the place of each partitioned parameter."""
    made: dict[int, Any] = {}
    for name, tensor in tensors.items():
        if not hasattr(tensor, "ds_id") or id(tensor) in made:
            continue
        if lacking := [hook for hook in deepspeed.ON_EACH_PARAMETER if not hasattr(tensor, hook)]:
            raise InvalidArgument(f'this DeepSpeed gives ZeRO-3 tensor "{name}" no {lacking[0]}')
        if (
            tensor.ds_tensor.numel() * dist.get_world_size(tensor.ds_process_group)
            < tensor.ds_numel
        ):
            raise InvalidArgument(f'ZeRO-3 has swapped tensor "{name}" out to NVMe')
        if hasattr(tensor.ds_tensor, "ds_quant_scale"):
            raise InvalidArgument(f'ZeRO-3 holds tensor "{name}" quantised')
        stand_in: Any = torch.empty(tensor.ds_shape, dtype=tensor.ds_tensor.dtype, device="meta")
        stand_in.partitioned = tensor
        made[id(tensor)] = stand_in
    return {name: made.get(id(tensor), tensor) for name, tensor in tensors.items()}


def is_stand_in(tensor: object) -> bool:
    return hasattr(tensor, "partitioned")


def own_run(stand_in: Any, saved: SavedTensor | None = None) -> Placed | None:
    """Return this rank's run of the parameter, or of `saved`, which must be a view of it.

    Returns None if this rank holds none of those elements.
    """
    parameter = stand_in.partitioned
    local = parameter.ds_tensor.detach()
    start = dist.get_rank(parameter.ds_process_group) * len(local)
    shape, offset = (saved.shape, saved.boxes[0].offset) if saved else (tuple(stand_in.shape), 0)
    first, end = max(start, offset), min(start + len(local), offset + torch.Size(shape).numel())
    if first >= end:
        return None
    return Placed.run(local[first - start : end - start], shape, first - offset)


def gathered(stand_in: Any) -> torch.Tensor:
    """Gather the whole parameter. Every rank of the parameter's group must call this."""
    parameter = stand_in.partitioned
    local, group = parameter.ds_tensor.detach().to(parameter.device), parameter.ds_process_group
    whole = local.new_empty(dist.get_world_size(group), len(local))
    dist.all_gather(list(whole), local, group=group)
    return whole.view(-1)[: parameter.ds_numel].view(stand_in.shape)  # type: ignore[no-any-return]
