"""Boxes of tensors. Each kind of box reaches the core as a placement."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from weightpulse import _core

if TYPE_CHECKING:
    import torch

Shape = tuple[int, ...]


def row_major(shape: Sequence[int]) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class PlacementSpec(NamedTuple):
    """The fields of the core's Placement, with an address for its memory."""

    name: str
    offset: Sequence[int]
    shape: Sequence[int]
    address: int
    strides: Sequence[int] = ()
    device: _core.Device | None = None
    tensor_shape: Sequence[int] = ()


@dataclass(frozen=True, eq=False)
class Placement:
    """`tensor`, a view with any strides, holds the box of the stream's `name` from `offset` on."""

    name: str
    tensor: torch.Tensor
    offset: Sequence[int] | None = None


@dataclass(frozen=True, eq=False)
class Shard:
    """A value for ShardedPublisher: `tensor` is the box at `offset` of a tensor of `shape`.

    It may be empty, or a strided view. A rank with several boxes of one tensor gives a list of
    them. A `tensor` with fewer dimensions than `shape` has an extent of 1 in the first ones.
    """

    tensor: torch.Tensor
    shape: Sequence[int]
    offset: Sequence[int]

    @property
    def dtype(self) -> torch.dtype:
        return self.tensor.dtype


@dataclass(frozen=True, eq=False)
class Placed:
    """A tensor of `shape`, of which these boxes hold all, or one rank's run of elements.

    The boxes lie on one device. They may be boxes of a reshaped form of the tensor, and then each
    box's `shape` is the shape of that form.
    """

    shape: Shape
    dtype: torch.dtype
    boxes: list[Shard]

    @staticmethod
    def run(local: torch.Tensor, shape: Sequence[int], start: int) -> Placed:
        """`local`, read in row-major order, holds the elements from `start` on."""
        return Placed(tuple(shape), local.dtype, [Shard(local, (math.prod(shape),), (start,))])
