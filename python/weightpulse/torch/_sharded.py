"""A publisher for FSDP2, DTensor, DDP, ZeRO-3 and plain shards."""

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
from weightpulse._api.fleet import WorkerStatus, metadata_text, wait_for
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
from weightpulse._errors import InvalidArgument, StoreError
from weightpulse._tensors.borrowed import Model, Transform, Weights
from weightpulse._tensors.feeder import alone, pairs_of
from weightpulse._tensors.outlet import Outlet, Pairs, Peft, Recipe, check_peft, quantizer_for
from weightpulse.torch._boxes import Boxes, is_boxed
from weightpulse.torch._group import Group
from weightpulse.torch._replicas import Replicas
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
                keep_every_step=keep_every_step,
                diff_on_device=diff_on_device,
                quantizer=quantizer,
            )
            return _core.ShardedPublisher(native_store(url), self._group.native, settings)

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
        self._execution = _core.Execution(threads=options.get("threads"))
        self._check_replicas, self._replicas_agreed = check_replicas, False
        self._unflushed: list[Published] = []
        check = functools.partial(inspect, url, **options) if self._group.rank == 0 else None
        self._abandon = weakref.finalize(
            self, _abandon, self._native, self._unflushed, check, os.getpid()
        )

    def publish(
        self, weights: Model | Pairs, step: int, *, anchor: bool = False, metadata: object = None
    ) -> Published:
        """Publish a step. A plain tensor must be the same on every rank that gives it.

        `weights` is a module, a mapping or an iterator, as for Publisher. Their values may also
        be DTensors, Shards, or lists of Shards. The `metadata` of rank 0 is kept.
        """
        pairs: Iterator[tuple[str, Any]] = iter(())

        def publish() -> dict[str, Any]:
            nonlocal pairs
            given = self._outlet.open(self._outlet.look(weights, anchor)[0])
            pairs = pairs_of(given)
            label = (operator.index(step), bool(anchor), metadata_text(metadata))
            whole = self._outlet.convert(given) if isinstance(given, Mapping) else None
            # A module's tensors may have to come in turn on only some stages of a pipeline.
            is_in_turn = whole is None or any(map(is_boxed, whole.values()))
            compares = bool(self._check_replicas or anchor or not self._replicas_agreed)
            self._replicas_agreed = not compares
            said = self._group.native.exchange(bytes([is_in_turn, compares]))
            is_in_turn, compares = map(any, zip(*said, strict=True))
            execution = self._execution if compares and len(said) > 1 else None
            replicas = Replicas(execution, self._outlet.cast, self._outlet.buffers)
            if is_in_turn or self._outlet.quantizer or whole is None:
                batches = map(self._outlet.convert, map(alone, pairs)) if whole is None else [whole]
                return self._native.publish_in_turn(
                    lambda intake: self._fill(intake, batches, whole is not None, replicas),
                    pairs,
                    *label,
                )
            ranges, others = split_by_placement(whole)
            shards = Shards(ranges | shard_by_rows(self._group, others))
            self._outlet.check()
            replicas.note_shards(shards)
            replicas.judge(self._group)
            return self._native.publish(shards.tensors, shards.offsets, *label)

        try:
            self._unflushed[:] = [Published(**self._group.together(publish))]
        finally:
            collections.deque(pairs, 0)
        self._replicas_agreed = True
        return self._unflushed[0]

    def flush(self) -> Version | None:
        """Wait for every rank's uploads, and return the newest version."""
        self._unflushed.clear()
        return version_of(self._group.together(self._native.flush))

    @property
    def backlog(self) -> int:
        """As Publisher.backlog. It involves no other rank, and only rank 0's is always current."""
        return self._native.backlog()

    def workers(self) -> list[WorkerStatus]:
        """As Publisher.workers. Every rank gets the same answer."""
        return [WorkerStatus(**fields) for fields in self._group.together(self._native.workers)]

    def wait_for(
        self, sequence: int, *, workers: int | None = None, timeout: float | None = None
    ) -> bool:
        """As Publisher.wait_for. Every rank gets the same answer."""
        return self._group.together(lambda: wait_for(self._native, sequence, workers, timeout))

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

    def _fill(
        self,
        intake: _core.ShardIntake,
        batches: Iterable[Weights],
        is_whole: bool,
        replicas: Replicas,
    ) -> None:
        def add(made: Iterable[Weights]) -> None:
            for weights in made:
                shards = Shards(weights)
                intake.add(shards.tensors, shards.offsets)
                replicas.note_shards(shards)

        # Ranks may yield different tensors, so they can meet to reshard only at the end.
        put_off: dict[str, Any] = {}
        boxes = Boxes(self._group, replicas, is_whole)
        for batch in batches:
            ranges, others = split_by_placement(boxes.take(batch))
            add(self._outlet.coded(ranges, is_lasting=is_whole))
            for name, tensor in others.items():
                if name in put_off:
                    raise InvalidArgument(f'the name "{name}" appears twice')
                put_off[name] = tensor if is_whole else tensor.clone()
        add(self._outlet.coded(shard_by_rows(self._group, put_off), is_lasting=True))
        for runs in boxes.rest():
            add(self._outlet.coded(runs, is_lasting=True))
        add(self._outlet.held_back(self._group.native.exchange))
        self._outlet.check()
        replicas.judge(self._group)
