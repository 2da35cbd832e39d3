"""The trainer's end of a stream."""

from __future__ import annotations

import dataclasses
import math
import operator
import os
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from weightpulse import _core
from weightpulse._api.fleet import WorkerStatus, metadata_text
from weightpulse._api.patch import Codec, StrPath, cast_of
from weightpulse._api.store import Location, native_store
from weightpulse._api.stream import (
    DEFAULT_RETENTION,
    Retention,
    StreamOptions,
    Version,
    native_retention,
    stream_options,
    version_of,
)
from weightpulse._errors import InvalidArgument
from weightpulse._publish.batches import Ranks
from weightpulse._publish.plan import Pairs, Recipe, settings_for
from weightpulse._publish.steps import Steps
from weightpulse._tensors.borrowed import Model, Transform
from weightpulse._tensors.settings import Peft

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack


class _BytesWhenRead:
    """The field `bytes`, which may be given as a count that the background is still working out."""

    def __get__(self, instance: object, owner: type | None = None) -> object:
        if instance is None:
            return self
        value = vars(instance)["bytes"]
        return value.wait() if isinstance(value, _core.ByteCount) else value

    def __set__(self, instance: object, value: int | _core.ByteCount) -> None:
        vars(instance)["bytes"] = value


def knows_bytes(published: Published) -> bool:
    """Whether reading `published.bytes` would return at once."""
    value = vars(published)["bytes"]
    return not isinstance(value, _core.ByteCount) or value.is_known()


@dataclass(frozen=True)
class Published:
    """The result of one step, which gets `sequence` unless a later step replaces it in the queue.

    Reading `bytes` waits for any coding that is still going on in the background. The value is 0 if
    that coding fails or a later step overtakes it, and while another rank's share is over 30
    seconds late.

    The call spent `wait_seconds` waiting for earlier steps, `encode_seconds` comparing and on any
    coding that is not left to the background, and `upload_seconds` on any upload in the foreground.
    """

    sequence: int
    step: int
    digest: str
    is_anchor: bool
    bytes: int
    dense_bytes: int
    changed: int
    elements: int
    wait_seconds: float = field(default=0, compare=False)
    encode_seconds: float = field(default=0, compare=False)
    upload_seconds: float = field(default=0, compare=False)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"bytes": self.bytes}


Published.bytes = _BytesWhenRead()  # type: ignore[assignment]


def _label(step: int, anchor: bool, metadata: object) -> tuple[int, _core.PublishOptions]:
    options = _core.PublishOptions(anchor=bool(anchor), metadata=metadata_text(metadata))
    return operator.index(step), options


def _finalize(native: _core.Publisher, ending: Callable[[], object], process: int) -> None:
    """Python only prints what a finaliser raises, so the exit status has to tell of a failure."""
    try:
        if os.getpid() == process:
            ending()
    except BaseException:
        _core.fail_at_exit()
        raise
    finally:
        native.close()


class Publisher:
    """Publishes weights step by step, holding one snapshot of them at the published dtype.

    On a stream that has versions, it carries on from the newest, whatever step it is given.

    Args:
        dtype: Rounds float32 tensors to "bfloat16" or "float16"; other dtypes pass unchanged.
        keep: Names or globs of tensors that stay float32.
        peft: For a model with a PEFT adapter: "merged", the default, or "adapter" alone.
        quantize: Publishes the FP8 or integer checkpoint that this recipe gives: a Hugging Face
            `quantization_config`, or the folder of a rollout checkpoint that has one.
        transform: Given a name and a tensor of the state dict, returns the names and tensors to
            publish in its place.
        diff_on_device: Keeps the snapshot on the NVIDIA GPU that has the weights, so that only
            changes leave it. Otherwise it lies in pinned host memory.
        files: A folder whose tokenizer and config files travel with the stream. A model's own
            config travels even without this option. Folders also get the tensors of its checkpoint
            that the trainer never loaded, such as draft layers.
        background: Uploads while the trainer goes on, and a new stream's first anchor behind the
            patches. The default is True unless the store is local.
        keep_every_step: Makes `publish` wait when uploads fall behind. With False, `publish`
            returns, and waiting steps become one patch.
        retention: What to keep when pruning; None keeps everything. By default, what the stream
            remembers.
        single_writer: Promises that nobody else publishes, so that the store needs no
            create-only writes.
    """

    _ranks = Ranks()

    def __init__(
        self,
        url: Location,
        *,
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
        ranks = self._ranks

        def start() -> None:
            settings = settings_for(cast_of(dtype, keep), quantize, transform, peft, files)
            native_options = _core.PublisherOptions(
                codec=codec,
                cast=settings.cast,
                files=files,
                quantize=settings.recipe,
                background=background,
                keep_every_step=keep_every_step,
                retention=native_retention(retention) if retention else None,
                single_writer=single_writer,
                stream=stream_options(options),
                diff_on_device=diff_on_device,
                check_replicas=ranks.checks_replicas,
            )
            self._native = _core.Publisher(native_store(url), ranks.group, native_options)
            found = {each["name"]: each for each in self._native.found_tensors()}
            settings = dataclasses.replace(
                settings, found=found, sends_files=True, in_ranks=ranks.group is not None
            )
            self._steps = Steps(self._native, settings, ranks)

        ranks.together(start)
        self._process = os.getpid()
        self._finalizer = weakref.finalize(
            self, _finalize, self._native, self._ending(url, options), self._process
        )

    def publish(
        self, weights: Model | Pairs, step: int, *, anchor: bool = False, metadata: object = None
    ) -> Published:
        """Publish a step, returning once the weights may be changed again.

        `weights` is a torch module, which travels as `save_pretrained` would write it, or a mapping
        from names to tensors. It may also be an iterator of (name, tensor) pairs. An iterator is
        always read to its end, and each tensor may be freed or reused as soon as the next is asked
        for.
        `anchor` sends all the weights, which is also how a stream changes its set of tensors.
        `metadata` is any JSON value of up to 4,096 bytes, which the version keeps.
        A background upload that failed is raised here or by `flush`; the next call carries on.
        """
        return Published(
            **self._steps.publish(weights, anchor, lambda: _label(step, anchor, metadata))
        )

    def flush(self) -> Version | None:
        """Wait for every upload, and return the newest version."""
        return version_of(self._ranks.together(self._native.flush))

    @property
    def backlog(self) -> int:
        """How many steps have been published, but are not committed yet."""
        return self._native.backlog()

    def workers(self) -> list[WorkerStatus]:
        """Return the workers that have reported under a name, dead ones too until `forget`."""
        return [WorkerStatus(**fields) for fields in self._ranks.together(self._native.workers)]

    def wait_for(
        self, sequence: int, *, workers: int | None = None, timeout: float | None = None
    ) -> bool:
        """Return True once that many `workers` hold `sequence` or a newer version, or else False.

        By default, every listed worker must hold it, dead ones too, and at least one. Only a
        worker that reports this publisher's digest counts. The call raises the error of a failed
        upload, and Conflict once another publisher has taken over the stream.
        """

        def wait() -> bool:
            if sequence < 1 or (workers or 0) < 0:
                raise InvalidArgument("sequence must be 1 or more, and workers cannot be negative")
            seconds = math.inf if timeout is None else timeout
            return self._native.wait_for(operator.index(sequence), workers, seconds)

        return self._ranks.together(wait)

    def close(self) -> None:
        """Flush, and free the snapshot.

        Also done when the publisher is dropped, or at exit. If it fails then, the process exits
        with status 1.
        """
        try:
            if self._finalizer.detach() and os.getpid() == self._process:
                self.flush()
        finally:
            self._native.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is KeyboardInterrupt:
            self._finalizer.detach()
        self.close()

    def _ending(self, url: Location, options: StreamOptions) -> Callable[[], object]:
        """Return what runs if the publisher is dropped unclosed. It must not hold `self`."""
        return self._native.flush


def publish(
    checkpoint: StrPath,
    url: Location,
    step: int,
    *,
    base: StrPath | None = None,
    anchor: bool = False,
    dtype: object = None,
    keep: str | Iterable[str] = (),
    codec: Codec = "relative",
    quantize: Recipe | None = None,
    files: StrPath | None = None,
    retention: Retention | None = DEFAULT_RETENTION,
    single_writer: bool = False,
    metadata: object = None,
    **options: Unpack[StreamOptions],
) -> Published:
    """Publish a checkpoint on disk, with no snapshot in memory.

    The previous version is rebuilt from the store, starting from the checkpoint `base` if that was
    published earlier, which saves downloading an anchor.
    """
    settings = _core.PublisherOptions(
        codec=codec,
        cast=cast_of(dtype, keep),
        files=files,
        quantize=settings_for(_core.Cast(), quantize).recipe,
        retention=native_retention(retention) if retention else None,
        single_writer=single_writer,
        stream=stream_options(options),
    )
    store, (number, step_options) = native_store(url), _label(step, anchor, metadata)
    return Published(**_core.publish(checkpoint, store, number, settings, step_options, base))
