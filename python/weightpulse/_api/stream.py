"""What every user of a stream shares, and the tools that look after one."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from weightpulse import _core
from weightpulse._api.patch import StrPath
from weightpulse._api.store import Location, native_store
from weightpulse._errors import Cancelled, InvalidArgument, logger

if TYPE_CHECKING:
    from typing_extensions import Unpack


class StreamOptions(TypedDict, total=False):
    """Keywords of everything that opens a stream. Keys and secrets are paths from `keygen`.

    `start_from` is a checkpoint that the workers have, or a version of another stream as "URL@STEP"
    or "URL@TAG". A new stream begins with a patch from it, and stores no anchor until one is due.
    Whoever lacks those weights meanwhile needs this keyword too.

    `progress` is called with a stage, its bytes done and their total, from any thread. By default
    a stage of over two seconds shows a bar on a terminal; False shows none.
    """

    sign_key: StrPath | None
    trust: StrPath | Sequence[StrPath] | None
    secret: StrPath | None
    stream_id: str | None
    start_from: StrPath | None
    threads: int | None
    progress: Callable[[str, int, int], object] | Literal[False] | None


def execution_of(given: StreamOptions) -> _core.Execution:
    progress = given.get("progress")
    execution = _core.Execution(threads=given.get("threads"), progress=progress or None)
    return execution.with_bar() if progress is None else execution


def refuse_empty(keywords: Mapping[str, object]) -> None:
    """An empty string must not turn off what a keyword protects."""
    for name, value in keywords.items():
        if isinstance(value, (str, bytes)) and not value:
            raise InvalidArgument(f"{name} is empty, as from an unset variable; pass None for none")


def stream_options(given: StreamOptions) -> _core.StreamOptions:
    # A misspelt `secret` must not quietly publish in the clear.
    if unknown := given.keys() - StreamOptions.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    refuse_empty(given)
    trust = given.get("trust")
    # A glob is a generator, which is true even if it finds nothing.
    keys = [trust] if isinstance(trust, (str, os.PathLike)) else list(trust or ())
    if trust is not None and not keys:
        raise InvalidArgument(
            "trust is empty, as from a glob that found no keys; pass None to check no signatures"
        )
    return _core.StreamOptions(
        sign_key=given.get("sign_key"),
        trust=keys,
        secret=given.get("secret"),
        stream_id=given.get("stream_id"),
        start_from=os.fspath(given.get("start_from") or ""),
        warn=logger.warning,
        execution=execution_of(given),
    )


@dataclass(frozen=True)
class Version:
    """One committed state of a stream. `step` is only a label: it may repeat or go backwards.

    `epoch` starts at 0, and rises whenever a trainer resumes from an earlier step.
    """

    sequence: int
    digest: str
    step: int
    time: float
    metadata: Any = field(default=None, compare=False)
    epoch: int = field(default=0, compare=False)


def version_of(fields: dict[str, Any] | None) -> Version | None:
    return Version(**fields) if fields else None


@dataclass(frozen=True)
class Link:
    """A stored patch between two sequence numbers; an anchor if `start` is 0."""

    start: int
    end: int
    bytes: int


@dataclass(frozen=True)
class TensorInfo:
    """`dtype` is spelt as in safetensors, such as "BF16"."""

    name: str
    dtype: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class StreamInfo:
    """A stream's retained versions, oldest first. A new worker downloads `join_bytes`.

    `start_from` is the publisher's, for as long as version 1 is retained.
    """

    id: str
    tensors: list[TensorInfo]
    versions: list[Version]
    links: list[Link]
    dense_bytes: int
    join_bytes: int
    is_signed: bool
    is_encrypted: bool
    tags: dict[str, Version] = field(default_factory=dict)
    start_from: str | None = None


@dataclass(frozen=True)
class Retention:
    """Keep at least the newest `versions`, and all since the `anchors`-th newest anchor.

    Older versions are withdrawn at once, and deleted by a prune at least `grace` seconds later.
    A stream remembers its last publisher's retention, which fills in each field that is None.
    A new stream starts with 100 versions, 2 anchors and 600 seconds.
    """

    versions: int | None = None
    anchors: int | None = None
    grace: float | None = None


DEFAULT_RETENTION = Retention()


def native_retention(retention: Retention) -> _core.Retention:
    return _core.Retention(**asdict(retention))


@dataclass(frozen=True)
class Pruned:
    """The first version that is still offered, and the keys that were deleted."""

    oldest: int
    removed: list[str]


def keygen(prefix: StrPath) -> None:
    """Write PREFIX.key for `sign_key`, PREFIX.pub for `trust`, and PREFIX.secret for `secret`."""
    _core.keygen(prefix)


def _describe(url: Location, options: StreamOptions, *, thorough: bool) -> StreamInfo:
    info = _core.inspect(native_store(url), stream_options(options), thorough)
    info["tensors"] = [TensorInfo(**tensor) for tensor in info["tensors"]]
    info["versions"] = [Version(**version) for version in info["versions"]]
    info["links"] = [Link(**link) for link in info["links"]]
    info["tags"] = {name: Version(**version) for name, version in info["tags"].items()}
    return StreamInfo(**info)


def inspect(url: Location, **options: Unpack[StreamOptions]) -> StreamInfo:
    """Describe a stream. Raises NotFound if nothing has been published."""
    return _describe(url, options, thorough=False)


def verify(url: Location, **options: Unpack[StreamOptions]) -> StreamInfo:
    """Also check every retained object, and rebuild the newest version."""
    return _describe(url, options, thorough=True)


def tag(
    url: Location,
    name: str,
    *,
    step: int | None = None,
    sequence: int | None = None,
    force: bool = False,
    **options: Unpack[StreamOptions],
) -> Version:
    """Name the newest version, or an earlier one, and keep it for good.

    Raises NotFound if no retained version has that very step, and Conflict if the tag names another
    version, unless `force` moves it. A move stores the patch that the tag's followers need. Tagging
    the same version again mends what is lost or damaged.
    """
    version = _core.VersionSelector(step=step, sequence=sequence)
    settings = _core.TagOptions(version=version, force=force, stream=stream_options(options))
    return Version(**_core.tag(native_store(url), name, settings))


def untag(url: Location, name: str, **options: Unpack[StreamOptions]) -> None:
    """Delete a tag, and what no other tag needs of it."""
    _core.untag(native_store(url), name, stream_options(options))


def merge(
    url: Location,
    *,
    spans: Sequence[int] = (8, 64),
    anchor: bool = False,
    **options: Unpack[StreamOptions],
) -> list[Link]:
    """Add a patch across each run of `spans` versions, and an anchor once joining is costly.

    Run this near the store; the publisher then sends no anchors. Returns the links that were added.
    """
    settings = _core.MergeOptions(spans=spans, anchor=anchor, stream=stream_options(options))
    return [Link(**link) for link in _core.merge(native_store(url), settings)]


def merge_forever(
    url: Location,
    *,
    spans: Sequence[int] = (8, 64),
    stop: threading.Event | None = None,
    **options: Unpack[StreamOptions],
) -> None:
    """Merge again as versions arrive, through any transient error, until `stop` is set."""
    settings = _core.MergeOptions(spans=spans, stream=stream_options(options))
    with contextlib.suppress(Cancelled):
        _core.merge_forever(native_store(url), settings, (stop or threading.Event()).is_set)


def copy(source: Location, target: Location) -> int:
    """Make `target` a mirror of a stream, with its tags, and return its newest sequence number.

    Needs no keys. Raises Conflict if the target holds another stream, or anything added there.
    """
    return _core.copy(native_store(source), native_store(target), stream_options({}))


def copy_forever(
    source: Location, target: Location, *, stop: threading.Event | None = None
) -> None:
    """Copy again after each change, through any transient error, until `stop` is set."""
    stores = native_store(source), native_store(target)
    with contextlib.suppress(Cancelled):
        _core.copy_forever(*stores, stream_options({}), (stop or threading.Event()).is_set)


def prune(
    url: Location,
    retention: Retention = DEFAULT_RETENTION,
    *,
    dry_run: bool = False,
    **options: Unpack[StreamOptions],
) -> Pruned:
    """Withdraw old versions, and delete those whose grace period has passed.

    Objects left behind by `tag` calls that raced, failed or were killed are deleted after the same
    period.
    """
    kept = native_retention(retention)
    return Pruned(**_core.prune(native_store(url), kept, stream_options(options), dry_run))
