"""A publisher for FSDP2, DTensor, DDP, ZeRO-3 and plain shards."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import torch.distributed as dist

from weightpulse._api.patch import Codec, StrPath
from weightpulse._api.publisher import Published, Publisher
from weightpulse._api.store import Location
from weightpulse._api.stream import DEFAULT_RETENTION, Retention, StreamOptions, Version, inspect
from weightpulse._errors import StoreError
from weightpulse._publish.plan import Pairs, Recipe
from weightpulse._tensors.borrowed import Model, Transform
from weightpulse._tensors.settings import Peft
from weightpulse.torch._group import Group
from weightpulse.torch._resharding import ShardedRanks

if TYPE_CHECKING:
    from typing_extensions import Unpack


class ShardedPublisher(Publisher):
    """A Publisher whose every method all the ranks of `group` call, with the same options.

    Each rank snapshots, compares and uploads only its own shards, and replicas are sent once.
    Readers cannot tell how the weights were sharded. A fault on one rank is raised on all.
    All ranks get the same results, except from `backlog`: that property asks no other rank, and is
    current only on rank 0.
    Call `close`, or the last step may not arrive; rank 0 then exits with status 1.

    Args:
        keep_every_step: Makes `publish` wait for the upload of the step before. With False,
            `publish` returns, and steps that pile up become one patch.
        check_replicas: Compares replicas by checksum at every step, and not only at the first
            and at anchors. Any that differ raise BaseMismatch. A module's buffers may differ.
    """

    def __init__(
        self,
        url: Location,
        *,
        group: dist.ProcessGroup | None = None,
        dtype: object = None,
        keep: str | Iterable[str] = (),
        codec: Codec = "relative",
        peft: Peft | None = None,
        quantize: Recipe | None = None,
        transform: Transform | None = None,
        diff_on_device: bool = False,
        files: StrPath | None = None,
        background: bool | None = None,
        keep_every_step: bool = True,
        retention: Retention | None = DEFAULT_RETENTION,
        single_writer: bool = False,
        check_replicas: bool = False,
        **options: Unpack[StreamOptions],
    ) -> None:
        self._group = Group(group)
        self._ranks = ShardedRanks(self._group, check_replicas, options.get("threads"))
        self._unflushed: list[Published] = []
        super().__init__(
            url,
            dtype=dtype,
            keep=keep,
            codec=codec,
            peft=peft,
            quantize=quantize,
            transform=transform,
            diff_on_device=diff_on_device,
            files=files,
            background=background,
            keep_every_step=keep_every_step,
            retention=retention,
            single_writer=single_writer,
            **options,
        )

    def publish(
        self, weights: Model | Pairs, step: int, *, anchor: bool = False, metadata: object = None
    ) -> Published:
        """Publish a step. A plain tensor must be the same on every rank that gives it.

        `weights` is a module, a mapping or an iterator, as for Publisher. Their values may also
        be DTensors, Shards, or lists of Shards. The `metadata` of rank 0 is kept.
        """
        self._unflushed[:] = [super().publish(weights, step, anchor=anchor, metadata=metadata)]
        return self._unflushed[0]

    def flush(self) -> Version | None:
        """Wait for every rank's uploads, and return the newest version."""
        self._unflushed.clear()
        return super().flush()

    def close(self) -> None:
        """Flush, and free the snapshot. Dropping the publisher cannot flush it."""
        super().close()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # After an error, the other ranks may not be coming to flush.
        if kind is not None:
            self._finalizer.detach()
        self.close()

    def _ending(self, url: Location, options: StreamOptions) -> Callable[[], object]:
        """Flushing takes every rank, so a publisher that was not closed can only report a loss."""
        native, unflushed, rank = self._native, self._unflushed, self._group.rank

        def report_loss() -> None:
            native.close()
            if rank == 0 and unflushed:
                last, info = unflushed[0], inspect(url, **options)
                newest = info.versions[-1]
                can_join = info.start_from or any(link.start == 0 for link in info.links)
                if not can_join or (newest.step, newest.digest) != (last.step, last.digest):
                    raise StoreError(
                        f"step {last.step} was not uploaded; call close() on every rank"
                    )

        return report_loss
