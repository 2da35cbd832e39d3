"""The worker's end of a stream."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from weightpulse import _core
from weightpulse._api.patch import StrPath
from weightpulse._api.store import Location, native_store
from weightpulse._api.stream import StreamOptions, Version, refuse_empty, stream_options, version_of
from weightpulse._subscribe.mirror import WeightsMirror
from weightpulse._tensors.borrowed import Model, Transform

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(frozen=True)
class Synced:
    """How a worker reached a version. `repaired` means that its weights had been altered.

    The `_seconds` fields time the stages of the sync. `pause_seconds` is 0 until the commit.
    """

    version: Version
    bytes: int
    patches: int
    from_anchor: bool
    repaired: bool
    download_seconds: float = field(default=0, compare=False)
    prepare_seconds: float = field(default=0, compare=False)
    pause_seconds: float = field(default=0, compare=False)


def subscriber_options(
    max_age: float | None,
    options: StreamOptions,
    downloads: StrPath | None = None,
    name: str | None = None,
    tag: str | None = None,
) -> _core.SubscriberOptions:
    refuse_empty({"name": name, "tag": tag})
    return _core.SubscriberOptions(
        max_age=max_age, stream=stream_options(options), downloads=downloads, name=name, tag=tag
    )


def synced_of(fields: dict[str, Any]) -> Synced:
    return Synced(**{**fields, "version": Version(**fields["version"])})


class StreamUpdate:
    """A version that is downloaded and verified, but not yet written."""

    def __init__(
        self,
        native: _core.StreamUpdate,
        weights: WeightsMirror,
        after_commit: Callable[[StreamUpdate], object] | None,
    ) -> None:
        self._native = native
        self._weights, self._target = weights, weights.target
        self._after_commit = after_commit
        self.info: Synced = synced_of(native.info())
        self.version: Version = self.info.version

    @property
    def changed_tensors(self) -> list[str]:
        """The names of the tensors that `commit` writes to."""
        return self._target.own_names(self._native.changed_tensors())

    def commit(self) -> None:
        """Write the changes; the only part that needs a pause.

        Raises Conflict, writing nothing, if another update was committed after this was fetched.
        """
        self._weights.check_unmoved(self._target)
        self._target.join_streams()
        self._native.commit()
        self.info = synced_of(self._native.info())
        if self._after_commit:
            self._after_commit(self)
            self._after_commit = None


class Subscriber:
    """Keeps `weights` in step with a stream, in place, on the host or on a GPU.

    Start-up, catch-up and repair all take the cheapest route from the bytes in `weights`.
    A call that fails leaves the weights as they were. Warnings go to the "weightpulse" logger.

    Args:
        weights: A torch module, whose tensors are looked up at each fetch. Or contiguous tensors
            with the stream's names, dtypes and shapes, or those of the trainer's state dict.
        transform: Given a name and a tensor, returns views of it under the stream's names.
        max_age: Raises TrustError when the newest version is older than this many seconds.
        after_commit: Called once after each new version or repair, to reset caches, for example.
            If it raises, the next `sync` calls it again.
        downloads: A folder in which an unfinished download outlives the process.
        name: Reports the worker's version under this name, for `status` and `wait_for`.
        tag: Follows this tag, backwards too, in place of the newest version.
    """

    def __init__(
        self,
        url: Location,
        weights: Model,
        *,
        transform: Transform | None = None,
        max_age: float | None = None,
        after_commit: Callable[[StreamUpdate], object] | None = None,
        downloads: StrPath | None = None,
        name: str | None = None,
        tag: str | None = None,
        **options: Unpack[StreamOptions],
    ) -> None:
        self._given = weights  # The mirror holds a module only weakly.
        self._weights = (
            weights if isinstance(weights, WeightsMirror) else WeightsMirror(weights, transform)
        )
        self._hook = after_commit
        self._owes_hook = False
        store = native_store(url)
        settings = subscriber_options(max_age, options, downloads, name, tag)
        known = self._weights.target.tensors
        self._native = _core.Subscriber.mirrored(store, self._weights, settings, known)
        weakref.finalize(self, self._native.stop_download)

    @property
    def version(self) -> Version | None:
        """What the weights were last proved to be. None at first, and once found altered."""
        return version_of(self._native.version())

    def fetch(self, timeout: float = 0) -> StreamUpdate | None:
        """Wait up to `timeout` for a newer version and prepare it. The weights stay in use.

        The call waits for a download that is making progress. If the store is unavailable, it warns
        and returns None, and the download goes on for the next call.
        """
        self._weights.before_fetch()
        native = self._native.fetch(timeout)
        return StreamUpdate(native, self._weights, self._after_commit) if native else None

    def sync(
        self,
        timeout: float = 0,
        *,
        step: int | None = None,
        sequence: int | None = None,
        tag: str | None = None,
    ) -> Synced:
        """Bring the weights to the newest version, or to one by its `step`, `sequence` or `tag`.

        Checks the real bytes even if nothing is new. Raises NotFound if the stream is still empty
        after `timeout` seconds, and StoreError if the store is unavailable for that long.
        """
        self._weights.before_fetch()
        version = _core.VersionSelector(tag=tag, step=step, sequence=sequence)
        native = self._native.fetch_current(timeout, version)
        is_news = self._owes_hook or synced_of(native.info()).version != self.version
        update = StreamUpdate(native, self._weights, self._after_commit if is_news else None)
        update.commit()
        return update.info

    def _after_commit(self, update: StreamUpdate) -> None:
        self._owes_hook = True
        if self._hook:
            self._hook(update)
        self._owes_hook = False
