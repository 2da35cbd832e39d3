"""Turns a copy between two strided views into boxes of the tensor that the first is a view of."""

import itertools
import math
from typing import NamedTuple

import torch

from weightpulse._tensors.placements import Shape, row_major

_MAX_BOXES = 4096


class _Axis(NamedTuple):
    source: int
    size: int
    target: int


def boxes_of(
    source: torch.Tensor, shape: Shape, target: torch.Tensor
) -> list[tuple[Shape, torch.Tensor]] | None:
    """Return each box's offset in `shape`, and a view of `target` that is shaped like the box.

    `source` is a view of a contiguous tensor of `shape`. Returns None if the copy cannot be
    described by a few boxes.
    """
    source, target = source.squeeze(), target.squeeze()
    if source.shape != target.shape or 0 in source.stride():
        return None
    axes = sorted(map(_Axis, source.stride(), source.shape, target.stride()))
    boxes = []
    work = [(axes, int(source.storage_offset()), int(target.storage_offset()))]
    while work:
        axes, start, target_start = work.pop()
        offset = tuple(start // step % n for step, n in zip(row_major(shape), shape, strict=True))
        if found := _one_box(axes, offset, shape):
            boxes.append((offset, target.as_strided(*found, target_start)))
            continue
        *inner, outer = axes
        if len(boxes) + len(work) + outer.size > _MAX_BOXES:
            return None
        work += [
            (inner, start + i * outer.source, target_start + i * outer.target)
            for i in range(outer.size)
        ]
    return boxes


def shape_for(sources: list[torch.Tensor], shape: Shape) -> Shape:
    """Return a reshaping of `shape` in which the views `sources` are few boxes.

    If their strides do not nest, `shape` is returned unchanged.
    """
    used = {step for each in sources for step in each.squeeze().stride() if step}
    pairs = list(itertools.pairwise(sorted({math.prod(shape), 1, *used}, reverse=True)))
    if any(outer % inner for outer, inner in pairs):
        return shape
    return tuple(outer // inner for outer, inner in pairs)


def _one_box(axes: list[_Axis], offset: Shape, shape: Shape) -> tuple[list[int], list[int]] | None:
    """Return the box's sizes and target strides, or None unless `axes` run along `shape`'s.

    `axes` are sorted innermost first.
    """
    sizes, strides = [1] * len(shape), [1] * len(shape)
    rest = axes[::-1]
    for dim, step in reversed(list(enumerate(row_major(shape)))):
        while rest and sizes[dim] < shape[dim] and rest[-1].source == step * sizes[dim]:
            axis = rest.pop()
            if sizes[dim] == 1:
                strides[dim] = axis.target
            elif axis.target != strides[dim] * sizes[dim]:
                return None
            taken = min(axis.size, shape[dim] // sizes[dim])
            sizes[dim] *= taken
            if taken == 1 or axis.size % taken or offset[dim] + sizes[dim] > shape[dim]:
                return None
            if taken < axis.size:
                rest.append(_Axis(axis.source * taken, axis.size // taken, axis.target * taken))
    return None if rest else (sizes, strides)
