"""Turns boxes of tensors into one run of elements on each rank, which is what the core takes."""

import itertools
import json
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from weightpulse._devices.bits import as_integers
from weightpulse._errors import InvalidArgument, SchemaMismatch
from weightpulse._modules.ranks import Span
from weightpulse._modules.views import Shape, row_major
from weightpulse._tensors.borrowed import Weights, check_has_memory, dtype_name
from weightpulse.torch._group import Group
from weightpulse.torch._replicas import Replicas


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


class Block(NamedTuple):
    offset: Shape
    size: Shape

    def meet(self, other: "Block") -> "Block | None":
        start = tuple(map(max, self.offset, other.offset))
        ends = (map(operator.add, each.offset, each.size) for each in (self, other))
        size = tuple(min(a, b) - at for a, b, at in zip(*ends, start, strict=True))
        return Block(start, size) if all(n > 0 for n in size) else None

    def within(self, outer: "Block", tensor: torch.Tensor) -> torch.Tensor:
        """This block's part of `tensor`, which holds `outer`."""
        starts = map(operator.sub, self.offset, outer.offset)
        return tensor[tuple(slice(at, at + n) for at, n in zip(starts, self.size, strict=True))]

    def is_run_of(self, shape: Shape) -> bool:
        first = next((axis for axis, n in enumerate(self.size) if n != 1), len(shape))
        return self.size[first + 1 :] == shape[first + 1 :]


@dataclass
class _Held:
    """What this rank gave of one tensor."""

    shape: Shape
    dtype: torch.dtype
    blocks: dict[Block, torch.Tensor]
    is_sent: bool = False

    def span(self) -> Span:
        """For one block that is a run."""
        ((block, tensor),) = self.blocks.items()
        start = sum(map(operator.mul, block.offset, row_major(self.shape)))
        return Span(tensor, self.shape, start)


def is_boxed(value: object) -> bool:
    first = value[0] if isinstance(value, (list, tuple)) and value else value
    return isinstance(first, Shard)


def _checked(shards: Sequence[Shard]) -> _Held:
    held = None
    for shard in shards:
        if not isinstance(shard, Shard) or not isinstance(shard.tensor, torch.Tensor):
            raise InvalidArgument("must be made of Shards of torch tensors")
        check_has_memory(shard.tensor)
        try:
            shape, offset = (tuple(map(operator.index, v)) for v in (shard.shape, shard.offset))
        except TypeError:
            raise InvalidArgument("needs a shape and an offset that list integers") from None
        size = (1,) * (len(shape) - shard.tensor.ndim) + tuple(shard.tensor.shape)
        is_empty = 0 in size
        if (
            len(offset) != len(shape)
            or len(size) != len(shape)
            or (
                not is_empty
                and any(
                    at < 0 or at + n > whole
                    for at, n, whole in zip(offset, size, shape, strict=True)
                )
            )
        ):
            raise InvalidArgument(f"of shape {shape} has no box of {size} at {offset}")
        held = held or _Held(shape, shard.dtype, {})
        if (shape, shard.dtype) != (held.shape, held.dtype):
            raise InvalidArgument("has Shards of several shapes or dtypes")
        if Block(offset, size) in held.blocks:
            raise InvalidArgument(f"has Shards that overlap at {offset}")
        if not is_empty:
            held.blocks[Block(offset, size)] = shard.tensor.detach().view(size)
    assert held
    return held


def _check_cover(name: str, shape: Shape, blocks: list[Block]) -> None:
    """`blocks` are in order."""
    for number, block in enumerate(blocks):
        for other in itertools.islice(blocks, number + 1, None):
            if other.offset[0] >= block.offset[0] + block.size[0]:
                break
            if both := block.meet(other):
                raise InvalidArgument(f'the shards of tensor "{name}" overlap at {both.offset}')
    if missing := math.prod(shape) - sum(math.prod(block.size) for block in blocks):
        raise InvalidArgument(
            f'the shards of tensor "{name}" leave a gap: no rank holds {missing} of its elements'
        )


class Boxes:
    """The Shards of one step. Call `take` on each batch, and then `rest` on every rank.

    Unless the caller's memory `is_lasting`, a run is passed on at once and other boxes are copied.
    """

    def __init__(self, group: Group, replicas: Replicas, is_lasting: bool) -> None:
        self._group, self._replicas, self._is_lasting = group, replicas, is_lasting
        self._held: dict[str, _Held] = {}

    def take(self, batch: Weights) -> dict[str, Any]:
        """Return what need not wait."""
        ready = {name: value for name, value in batch.items() if not is_boxed(value)}
        for name, value in batch.items() if len(ready) != len(batch) else ():
            if name in ready:
                continue
            if name in self._held:
                raise InvalidArgument(f'the name "{name}" appears twice; give its Shards as a list')
            try:
                held = self._held[name] = _checked([value] if isinstance(value, Shard) else value)
            except InvalidArgument as error:
                raise InvalidArgument(f'tensor "{name}" {error}') from None
            if self._is_lasting:
                continue
            if len(held.blocks) == 1 and next(iter(held.blocks)).is_run_of(held.shape):
                ready[name], held.is_sent = held.span(), True
            held.blocks = {
                block: torch.empty(0) if held.is_sent else tensor.clone()
                for block, tensor in held.blocks.items()
            }
        return ready

    def rest(self) -> Iterator[Weights]:
        """Yield this rank's run of each tensor that waited."""
        own = {
            name: [held.shape, dtype_name(held.dtype), held.is_sent, list(held.blocks)]
            for name, held in self._held.items()
        }
        messages = self._group.native.exchange(json.dumps(own).encode() if own else b"")
        described = [json.loads(each or "{}") for each in messages]
        runs: dict[str, Any] = {}
        for name in sorted({name for each in described for name in each}):
            said = {rank: each[name] for rank, each in enumerate(described) if name in each}
            if owners := self._plan(name, said, runs):
                yield self._deal(name, next(iter(said.values())), owners)
        yield runs  # Together, so that they can be tied.

    def _plan(self, name: str, said: dict[int, Any], runs: dict[str, Any]) -> dict[Block, int]:
        """Return the lowest rank with each block that must move. Otherwise add to `runs`."""
        first, (listed, dtype, *_) = next(iter(said.items()))
        shape = tuple(listed)
        owners: dict[Block, int] = {}
        sent: set[Block] = set()
        for rank, (other_shape, other_dtype, is_sent, blocks) in said.items():
            if (other_shape, other_dtype) != (listed, dtype):
                raise SchemaMismatch(
                    f'tensor "{name}" is {dtype} {listed} on rank {first}, '
                    f"but {other_dtype} {other_shape} on rank {rank}"
                )
            for offset, size in blocks:
                owners.setdefault(block := Block(tuple(offset), tuple(size)), rank)
                sent.update([block] if is_sent else [])
        _check_cover(name, shape, sorted(owners))
        held = self._held.get(name)
        if all(len(each[-1]) < 2 for each in said.values()) and all(
            block.is_run_of(shape) for block in owners
        ):
            if held and held.blocks and not held.is_sent:
                runs[name] = held.span()
            elif held and not owners:
                runs[name] = torch.empty(shape, dtype=held.dtype)
            return {}
        moving = {block: rank for block, rank in owners.items() if block not in sent}
        rows = _rows_of(moving, shape) if moving else None
        if rows and any(rows.meet(block) for block in sent):
            raise InvalidArgument(
                f'only some ranks hold whole rows of tensor "{name}"; pass a mapping'
            )
        for block, tensor in held.blocks.items() if held and not held.is_sent else ():
            self._replicas.note_tensor(name, block, tensor)
        return moving

    def _deal(self, name: str, described: Any, owners: dict[Block, int]) -> Weights:
        """One all-to-all gives each of the owners an equal share of the rows."""
        shape, dtype = tuple(described[0]), getattr(torch, described[1])
        rank, wire, takers = self._group.rank, self._group.wire, sorted(set(owners.values()))
        rows = _rows_of(owners, shape)
        edges = [rows.offset[0] + rows.size[0] * n // len(takers) for n in range(len(takers) + 1)]
        shares = {
            taker: Block((start, *rows.offset[1:]), (end - start, *shape[1:]))
            for taker, (start, end) in zip(takers, itertools.pairwise(edges), strict=True)
        }
        share, blocks = shares.get(rank), self._held.pop(name).blocks if name in self._held else {}
        outgoing = [
            (taker, piece.within(block, blocks[block]))
            for taker in takers
            for block in sorted(blocks)
            if owners.get(block) == rank and (piece := block.meet(shares[taker]))
        ]
        device = next(iter(blocks.values())).device if blocks else None
        result = torch.empty(share.size if share else 0, dtype=dtype, device=device)
        incoming = [
            (owner, piece.within(share, result))
            for owner, block in sorted((owner, block) for block, owner in owners.items())
            if share and (piece := block.meet(share))
        ]
        if len(takers) > 1:
            wire.all_to_all(outgoing, incoming, lambda: self._group.native.exchange(b""))
        else:
            for (_, source), (_, target) in zip(outgoing, incoming, strict=True):
                as_integers(target).copy_(as_integers(source))
        if not share or not result.numel():
            return {}
        return {name: Span(result, shape, share.offset[0] * math.prod(shape[1:]))}


def _rows_of(blocks: dict[Block, int], shape: Shape) -> Block:
    start = min(block.offset[0] for block in blocks)
    end = max(block.offset[0] + block.size[0] for block in blocks)
    return Block((start, *[0] * (len(shape) - 1)), (end - start, *shape[1:]))
