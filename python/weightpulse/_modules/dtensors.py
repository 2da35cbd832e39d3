"""One rank's share of a checkpoint's tensor, taken from the rank's own rows of a DTensor."""

import math
from typing import Any

from weightpulse._tensors.placements import Placed, Shape
from weightpulse._tracing.views import Box, SavedTensor


def is_by_rows(tensor: Any) -> bool:
    from torch.distributed.tensor import Replicate, Shard

    return all(
        type(each) is Replicate or (type(each) is Shard and each.dim == 0)
        for each in tensor.placements
    )


def local_offset(tensor: Any) -> Shape:
    """Where this rank's box of a DTensor starts."""
    return tuple(tensor.__create_chunk_list__()[0].offsets)


def first_element(tensor: Any) -> int:
    """Where this rank's run of elements starts, in a DTensor that is sharded by rows."""
    return local_offset(tensor)[0] * math.prod(tensor.shape[1:]) if tensor.ndim else 0


def _slices_within(box: Box, start: int, end: int) -> range | None:
    """Return the indices on the box's first axis whose slices lie between `start` and `end`.

    Returns None if a slice lies only partly in that range.
    """
    count, step = (box.size[0], max(1, box.stride[0])) if box.size else (1, 1)
    reach = 1 + sum((n - 1) * each for n, each in zip(box.size[1:], box.stride[1:], strict=True))
    first = max(0, (start - box.offset - reach) // step + 1)
    last = min(count, -((box.offset - end) // step))
    if first >= last or start == end:
        return range(0)
    is_inside = start <= box.offset + first * step and box.offset + (last - 1) * step + reach <= end
    return range(first, last) if is_inside else None


def splits_cleanly(saved: SavedTensor, tensor: Any) -> bool:
    """Whether every rank holds one run of `saved`. All ranks give the same answer."""
    if not saved.is_one_box or not saved.boxes[0].size or not is_by_rows(tensor):
        return False
    shards = [range(tensor.shape[0])]
    for placement, ranks in zip(tensor.placements, tensor.device_mesh.shape, strict=True):
        if placement.is_shard():
            sizes = [(rows, -(-len(rows) // ranks)) for rows in shards]
            shards = [rows[i * size : (i + 1) * size] for rows, size in sizes for i in range(ranks)]
    row = math.prod(tensor.shape[1:])
    return all(
        _slices_within(saved.boxes[0], rows.start * row, rows.stop * row) is not None
        for rows in shards
        if rows
    )


def own_run(saved: SavedTensor, tensor: Any) -> Placed | None:
    """Return this rank's run of `saved`, which must split cleanly. None if the rank holds none."""
    if tensor.device_mesh.get_coordinate() is None:
        return None
    box, local = saved.boxes[0], tensor.detach().to_local().contiguous()
    start = first_element(tensor)
    if not (own := _slices_within(box, start, start + local.numel())):
        return None
    part = box._replace(
        size=(len(own), *box.size[1:]), offset=box.offset + own.start * box.stride[0] - start
    )
    return Placed.run(part.in_memory(local), saved.shape, own.start * math.prod(box.size[1:]))
