"""A publisher for FSDP2, DTensor and DDP."""

from __future__ import annotations

import json
import operator
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate, Shard

from weightpulse import _core
from weightpulse._device import within_reach
from weightpulse._errors import InvalidArgument
from weightpulse._patch import Codec, StrPath, diff_options
from weightpulse._publisher import Published, writer_options
from weightpulse._store import Location, native_store
from weightpulse._stream import DEFAULT_RETENTION, Retention, StreamOptions, Version, logger
from weightpulse._tensors import Borrowed, Transform, Weights, stored_shape, transformed
from weightpulse.torch._group import Group

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack


class ShardedPublisher:
    """A Publisher whose every method all the ranks of `group` call, with the same options.

    Each rank snapshots, compares and uploads only its own shards, and replicas are sent once.
    Readers cannot tell how the weights were sharded. A fault on one rank is raised on all.
    One step uploads at a time. Call `close`, or the last may not arrive.
    """

    _is_open = False

    def __init__(
        self,
        url: Location,
        *,
        group: dist.ProcessGroup | None = None,
        dtype: object = None,
        keep: str | Iterable[str] = (),
        codec: Codec = "relative",
        transform: Transform | None = None,
        files: StrPath | None = None,
        background: bool | None = None,
        retention: Retention | None = DEFAULT_RETENTION,
        single_writer: bool = False,
        **options: Unpack[StreamOptions],
    ) -> None:
        self._group = Group(group)
        self._transform = transform

        def check() -> tuple[_core.Store, dict[str, Any]]:
            settings = diff_options(codec, dtype, keep) | writer_options(
                files, retention, single_writer, options
            )
            settings["background"] = background
            _core.check_publisher_options(settings)
            return native_store(url), settings

        store, self._settings = self._group.together(check)
        self._native = _core.ShardedPublisher(
            store, self._group.rank, self._group.all_gather, self._settings
        )
        self._is_open = True

    def publish(self, weights: Weights, step: int, *, anchor: bool = False) -> Published:
        """Publish a step. Of a plain tensor or a replica, the lowest rank's copy counts."""
        group = self._group
        held, step = group.together(
            lambda: (_held(transformed(weights, self._transform)), operator.index(step))
        )
        held |= self._by_rows({name: t for name, t in held.items() if not _is_one_range(t)})

        def describe() -> tuple[Borrowed, list[Any], list[int]]:
            local = {
                name: t.to_local() if isinstance(t, DTensor) else t for name, t in held.items()
            }
            borrowed = Borrowed(within_reach(local, self._settings), writable=False)
            tensors, offsets = [], []
            for name, dtype, shape, address, size in borrowed.tensors:
                whole = held[name]
                is_shard = isinstance(whole, DTensor)
                tensors.append(
                    (name, dtype, stored_shape(whole) if is_shard else shape, address, size)
                )
                offsets.append(
                    _first_row(whole) * size // shape[0] if is_shard and size and shape else 0
                )
            _core.check_tensors(tensors)
            return borrowed, tensors, offsets

        _borrowed, tensors, offsets = group.together(describe)
        return Published(**self._native.publish(tensors, offsets, step, bool(anchor)))

    def flush(self) -> Version | None:
        """Wait for every rank's uploads, and return the newest version."""
        version = self._native.flush()
        return Version(**version) if version else None

    def close(self) -> None:
        """Flush, and free the snapshot."""
        was_open, self._is_open = self._is_open, False
        try:
            if was_open:
                self._native.flush()
        finally:
            self._native.close()

    def __del__(self) -> None:
        if self._is_open:
            logger.warning("a ShardedPublisher was not closed, so its last step may not arrive")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # After an error, the other ranks may not be coming to flush.
        self._is_open = self._is_open and kind is None
        self.close()

    def _by_rows(self, tensors: dict[str, DTensor]) -> dict[str, DTensor]:
        """Shard these by rows instead, one at a time, once it is sure that every rank will join."""
        own = {
            name: [tuple(t.shape), str(t.placements), t.device_mesh.mesh.flatten().tolist()]
            for name, t in tensors.items()
        }
        message = json.dumps([dist.get_rank(), own]).encode() if own else b""
        plans = dict(json.loads(each) for each in self._group.all_gather(message) if each)
        for plan in plans.values():
            for name, layout in plan.items():
                if odd := [rank for rank in layout[-1] if plans.get(rank, {}).get(name) != layout]:
                    raise InvalidArgument(
                        f'rank {odd[0]} is in the mesh of "{name}", but does not give it alike'
                    )
        result: dict[str, Any] = {}
        for name, tensor in sorted(tensors.items()):
            mesh = tensor.device_mesh
            rows = tensor.redistribute(mesh, [Shard(0) if tensor.ndim else Replicate()] * mesh.ndim)
            result[name] = rows.clone()  # Its shard may be a view of all that was gathered.
        return result


def _held(weights: Weights) -> dict[str, Any]:
    return {
        name: t.detach() if isinstance(t, DTensor) else t
        for name, t in weights.items()
        if not isinstance(t, DTensor) or t.device_mesh.get_coordinate() is not None
    }


def _is_one_range(tensor: Any) -> bool:
    return not isinstance(tensor, DTensor) or all(
        type(each) is Replicate or (type(each) is Shard and each.dim == 0)
        for each in tensor.placements
    )


def _first_row(tensor: DTensor) -> int:
    return int(tensor.__create_chunk_list__()[0].offsets[0])
