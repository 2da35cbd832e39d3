"""What every user of a stream shares, and the tools that look after one."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, TypedDict

from weightpulse import _core
from weightpulse._api.patch import StrPath
from weightpulse._api.store import Location, native_store
from weightpulse._errors import Cancelled, InvalidArgument, logger

if TYPE_CHECKING:
    from typing_extensions import Unpack


class StreamOptions(TypedDict, total=False):
    """Keywords of everything that opens a stream. Keys and secrets are paths from `keygen`."""

    sign_key: StrPath | None
    trust: StrPath | Sequence[StrPath] | None
    secret: StrPath | None
    stream_id: str | None
    threads: int | None


def stream_options(given: StreamOptions) -> _core.StreamOptions:
    # A misspelt `secret` must not quietly publish in the clear.
    if unknown := given.keys() - StreamOptions.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    for name, value in given.items():
        if isinstance(value, (str, bytes)) and not value:
            raise InvalidArgument(f"{name} is empty, as from an unset variable; pass None for none")
    trust = given.get("trust")
    if trust is not None and not trust:
        logger.warning("trust lists no keys, so it checks no signatures")
    return _core.StreamOptions(
        sign_key=given.get("sign_key"),
        trust=[trust] if isinstance(trust, (str, os.PathLike)) else list(trust or ()),
        secret=given.get("secret"),
        stream_id=given.get("stream_id"),
        warn=logger.warning,
        execution=_core.Execution(threads=given.get("threads")),
    )


@dataclass(frozen=True)
class Version:
    """One committed state of a stream. `step` is only a label: it may repeat or go backwards."""

    sequence: int
    digest: str
    step: int
    time: float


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
    """A stream's retained versions, oldest first. A new worker downloads `join_bytes`."""

    id: str
    tensors: list[TensorInfo]
    versions: list[Version]
    links: list[Link]
    dense_bytes: int
    join_bytes: int
    is_signed: bool
    is_encrypted: bool


@dataclass(frozen=True)
class Retention:
    """Keep at least the newest `versions`, and all since the `anchors`-th newest anchor.

    Older versions are withdrawn at once, and deleted by a prune at least `grace` seconds later.
    A stream remembers its last publisher's, which holds wherever none is passed.
    """

    versions: int = 100
    anchors: int = 2
    grace: float = 600


DEFAULT_RETENTION = Retention()


def native_retention(retention: Retention) -> _core.Retention:
    return _core.Retention(**asdict(retention), is_explicit=retention is not DEFAULT_RETENTION)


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
    return StreamInfo(**info)


def inspect(url: Location, **options: Unpack[StreamOptions]) -> StreamInfo:
    """Describe a stream. Raises NotFound if nothing has been published."""
    return _describe(url, options, thorough=False)


def verify(url: Location, **options: Unpack[StreamOptions]) -> StreamInfo:
    """Also check every retained object, and rebuild the newest version."""
    return _describe(url, options, thorough=True)


def merge(
    url: Location,
    *,
    spans: Sequence[int] = (8, 64),
    anchor: bool = False,
    **options: Unpack[StreamOptions],
) -> list[Link]:
    """Add a patch across each run of `spans` versions, and an anchor once joining is costly.

    Run it near the store; the publisher then sends no anchors. Returns what it added.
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


def prune(
    url: Location,
    retention: Retention = DEFAULT_RETENTION,
    *,
    dry_run: bool = False,
    **options: Unpack[StreamOptions],
) -> Pruned:
    """Withdraw old versions, and delete those whose grace period has passed."""
    kept = native_retention(retention)
    return Pruned(**_core.prune(native_store(url), kept, stream_options(options), dry_run))
