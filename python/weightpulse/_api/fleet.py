"""What a trainer can learn of its workers."""

import json
from dataclasses import dataclass
from typing import Any

from weightpulse import _core
from weightpulse._api.store import Location, native_store
from weightpulse._errors import InvalidArgument


@dataclass(frozen=True)
class WorkerStatus:
    """What a worker with a name last said of itself.

    The worker got version `sequence` at `time` by its own clock, and is `lag` versions behind.
    `sequence` is 0 if the worker's digest is that of no version of this stream. `error` has any
    fault in the report, and the worker's last error since it got that version.

    Workers that share a name show as the one that is furthest behind. Reports that cannot be read,
    or are past the limit, show as a worker with no version.

    `bytes` is what the worker downloaded for that version. A worker `is_dead` once it has ended or
    has been silent for 30 s. It is listed for a day, or until `forget`.
    """

    name: str
    sequence: int
    lag: int
    time: float
    pause_seconds: float
    error: str | None
    silence_seconds: float
    bytes: int = 0
    is_dead: bool = False


def forget(url: Location, *names: str) -> list[str]:
    """Take dead workers off the list: those with `names`, or else all. Return their names.

    Raises NotFound for a name that is not listed, and Conflict for a worker that is alive.
    """
    return _core.forget(native_store(url), names)


def metadata_text(metadata: object) -> str:
    def plain(value: Any) -> object:
        if not hasattr(value, "tolist"):
            raise TypeError(f"it holds a {type(value).__name__}")
        return value.tolist()

    if metadata is None:
        return ""
    try:
        text = json.dumps(
            metadata, ensure_ascii=False, allow_nan=False, default=plain, separators=(",", ":")
        )
        text.encode()  # A lone surrogate is no text.
    except (RecursionError, TypeError, ValueError) as error:
        raise InvalidArgument(f"the metadata cannot be JSON: {error}") from None
    return text
