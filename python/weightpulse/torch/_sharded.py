"""A publisher for FSDP2, DTensor and DDP."""

from __future__ import annotations

import collections
import functools
import operator
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from weightpulse import _core
from weightpulse._api.patch import Codec, StrPath, cast_of
from weightpulse._api.publisher import Published, failing_the_exit, publisher_options
from weightpulse._api.store import Location, native_store
from weightpulse._api.stream import (
    DEFAULT_RETENTION,
    Retention,
    StreamInfo,
    StreamOptions,
    Version,
    inspect,
    version_of,
)
from weightpulse._errors import InvalidArgument, StoreError, logger
from weightpulse._tensors.borrowed import Model, Transform, Weights
from weightpulse._tensors.feeder import alone, pairs_of
from weightpulse._tensors.outlet import Outlet, Pairs, Peft, Recipe, check_peft, quantizer_for
from weightpulse.torch._group import Group
from weightpulse.torch._shards import Shards, shard_by_rows, split_by_placement

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack


def _abandon(
    native: _core.ShardedPublisher,
    unflushed: list[Published],
    describe: Callable[[], StreamInfo] | None,
    process: int,
) -> None:
    """Flushing takes every rank, so a publisher that was not closed can only report a loss."""
    if os.getpid() != process:
        return
    logger.warning("a ShardedPublisher was not closed, so its last step may not arrive")
    native.close()
    if describe and unflushed:
        with failing_the_exit():
            last, newest = unflushed[0], describe().versions[-1]
            if (newest.step, newest.digest) != (last.step, last.digest):
                raise StoreError(f"step {last.step} was not uploaded; call close() on every rank")


class ShardedPublisher:
    """A Publisher whose every method all the ranks of `group` call, with the same options.

    Each rank snapshots, compares and uploads only its own shards, and replicas are sent once.
    Readers cannot tell how the weights were sharded. A fault on one rank is raised on all.
    Call `close`, or the last step may not arrive; rank 0 then exits with status 1.

    Args:
        keep_every_step: Makes `publish` wait for the upload of the step before. Otherwise it goes
            on, and steps that pile up become one patch.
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
        **options: Unpack[StreamOptions],
    ) -> None:
        self._group = Group(group)
        quantizer = None

        def start() -> _core.ShardedPublisher:
            nonlocal quantizer
            check_peft(peft)
            quantizer = quantizer_for(quantize, cast_of(dtype, keep), peft, files)
            settings = publisher_options(
                codec,
                cast_of(dtype, keep),
                files,
                retention,
                single_writer,
                options,
                background=background,
                diff_on_device=diff_on_device,
                quantizer=quantizer,
            )
            return _core.ShardedPublisher(
                native_store(url), self._group.native, settings, not keep_every_step
            )

        self._native = self._group.together(start)
        self._outlet = Outlet(
            cast_of(dtype, keep),
            transform,
            peft,
            self._native,
            files,
            in_ranks=True,
            quantizer=quantizer,
        )
        self._unflushed: list[Published] = []
        check = functools.partial(inspect, url, **options) if self._group.rank == 0 else None
        self._abandon = weakref.finalize(
            self, _abandon, self._native, self._unflushed, check, os.getpid()
        )

    def publish(self, weights: Model | Pairs, step: int, *, anchor: bool = False) -> Published:
        """Publish a step. Of a plain tensor or a replica, the lowest rank's copy counts.

        `weights` is a module, a mapping or an iterator, as for Publisher.
        """
        pairs: Iterator[tuple[str, Any]] = iter(())

        def publish() -> dict[str, Any]:
            nonlocal pairs
            given = self._outlet.open(self._outlet.look(weights, anchor)[0])
            pairs = pairs_of(given)
            # A module's tensors may have to come in turn on only some stages of a pipeline.
            is_whole = isinstance(given, Mapping)
            is_in_turn = any(self._group.native.exchange(b"" if is_whole else b"1"))
            if is_in_turn or self._outlet.quantizer or not isinstance(given, Mapping):
                batches = [given] if isinstance(given, Mapping) else map(alone, pairs)
                return self._native.publish_in_turn(
                    lambda intake: self._fill(intake, batches, is_whole),
                    pairs,
                    operator.index(step),
                    bool(anchor),
                )
            ranges, others = split_by_placement(self._outlet.convert(given))
            shards = Shards(ranges | shard_by_rows(self._group, others))
            self._outlet.check()
            return self._native.publish(
                shards.tensors, shards.offsets, operator.index(step), bool(anchor)
            )

        try:
            self._unflushed[:] = [Published(**self._group.together(publish))]
        finally:
            collections.deque(pairs, 0)
        return self._unflushed[0]

    def flush(self) -> Version | None:
        """Wait for every rank's uploads, and return the newest version."""
        self._unflushed.clear()
        return version_of(self._group.together(self._native.flush))

    def close(self) -> None:
        """Flush, and free the snapshot."""
        try:
            if self._abandon.detach():
                self.flush()
        finally:
            self._native.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # After an error, the other ranks may not be coming to flush.
        if kind is not None:
            self._abandon.detach()
        self.close()

    def _fill(self, intake: _core.ShardIntake, batches: Iterable[Weights], is_whole: bool) -> None:
        def add(made: Iterable[Weights]) -> None:
            for weights in made:
                shards = Shards(weights)
                intake.add(shards.tensors, shards.offsets)

        # Ranks may yield different tensors, so they can meet to reshard only at the end.
        put_off: dict[str, Any] = {}
        for batch in batches:
            ranges, others = split_by_placement(self._outlet.convert(batch))
            add(self._outlet.coded(ranges, is_lasting=is_whole))
            for name, tensor in others.items():
                if name in put_off:
                    raise InvalidArgument(f'the name "{name}" appears twice')
                put_off[name] = tensor if is_whole else tensor.clone()
        add(self._outlet.coded(shard_by_rows(self._group, put_off), is_lasting=True))
        add(self._outlet.held_back(self._group.native.exchange))
        self._outlet.check()
