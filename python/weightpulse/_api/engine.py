"""The worker's end of a stream, for an engine with a layout of its own."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from weightpulse import _core
from weightpulse._api.patch import StrPath
from weightpulse._api.store import Location, native_store
from weightpulse._api.stream import StreamOptions, Version, version_of
from weightpulse._api.subscriber import Synced, subscriber_options, synced_of
from weightpulse._errors import InvalidArgument
from weightpulse._tensors.borrowed import Borrowed
from weightpulse._tensors.decoded import Framework, positions_and_values

if TYPE_CHECKING:
    from typing_extensions import Unpack

Rename = Callable[[str], str | None]


@dataclass(frozen=True, eq=False)
class TensorChanges:
    """New `values` for rising `positions` of a flat tensor. With no positions, the whole tensor."""

    name: str
    shape: tuple[int, ...]
    positions: Any | None
    values: Any


@dataclass(frozen=True)
class Proof:
    """What is known of each tensor of the stream, over all the ranks of a model.

    Attributes:
        proved: The model's real bytes match the version's checksum.
        reloaded: The tensor matched that checksum when it was loaded, but cannot be read back.
        unused: The model does not take the tensor.
        frozen: The stream lacks the tensor, which keeps the values that the model started with.
    """

    proved: list[str]
    reloaded: list[str]
    unused: list[str]
    frozen: list[str] = field(default_factory=list)


class EngineUpdate:
    """A version that is downloaded and checked, for the engine's own loader to write.

    Attributes:
        changed_tensors: The wanted tensors that change, in natural order, which keeps layers
            together.
        is_complete: The update has every wanted tensor whole, as the first update does.
        verified: "patches" if the patches are the stream's, and start from the version last
            committed here; "tensors" if each tensor also matched its checksum in the digest;
            "digest" if the real bytes of the host copy have the version's digest. The engine's own
            tensors are checked only if you pass them to `check`.
    """

    def __init__(
        self, native: _core.EngineUpdate, rename: Rename | None, framework: Framework
    ) -> None:
        self._native = native
        self._framework = framework
        summary = native.summary()
        self._stored = {(rename and rename(name)) or name: name for name in summary["names"]}
        if len(self._stored) != len(summary["names"]):
            lost = min(set(summary["names"]) - set(self._stored.values()))
            raise InvalidArgument(f'rename gives "{lost}" the same name as another tensor')
        self.info: Synced = synced_of(summary["info"])
        self.version: Version = self.info.version
        self.changed_tensors: list[str] = list(self._stored)
        self.is_complete: bool = summary["is_complete"]
        self.verified: Literal["patches", "tensors", "digest"] = summary["verified"]

    def changes(self) -> Iterator[TensorChanges]:
        """Yield each tensor's changes, which need none of its old values."""
        for name, stored in self._stored.items():
            changes = self._native.changes(stored, False)
            yield TensorChanges(
                name, changes["shape"], *positions_and_values(changes, self._framework)
            )

    def tensors(self) -> Iterator[tuple[str, Any]]:
        """Yield each tensor whole, which needs a host copy or a complete update."""
        for name, stored in self._stored.items():
            yield name, positions_and_values(self._native.changes(stored, True), self._framework)[1]

    def check(self, name: str, written: Any) -> None:
        """Raise BaseMismatch unless a tensor read back from the engine is this version's."""
        borrowed = Borrowed({self._stored.get(name, name): written}, writable=False)
        self._native.check(borrowed.tensors)

    def commit(self, write: Callable[[], object]) -> None:
        """Call `write`, which puts the changes or the tensors into the engine.

        If it raises, the subscriber holds no version and its next update is complete. Raises
        Conflict first if another update was committed after this was fetched.
        """

        def call() -> None:
            write()

        self._native.commit(call)
        self.info = synced_of(self._native.summary()["info"])


class EngineSubscriber:
    """Reads a stream in checkpoint coordinates, for an engine that fuses, shards or quantises.

    Args:
        host_copy: A folder that the ranks of one host keep current and share, best in /dev/shm.
            A stream with the relative codec needs one.
        rename: Gives the engine's name for a tensor, or None if this rank does not want it. With no
            host copy, only wanted tensors are downloaded.
        framework: Gives tensors as "torch" or "numpy" ones.
        downloads: A folder in which an unfinished download outlives the process; by default, the
            host copy.
        name: As for Subscriber, and so is `tag`.
    """

    def __init__(
        self,
        url: Location,
        *,
        host_copy: StrPath | None = None,
        rename: Rename | None = None,
        framework: Framework = "torch",
        max_age: float | None = None,
        downloads: StrPath | None = None,
        name: str | None = None,
        tag: str | None = None,
        **options: Unpack[StreamOptions],
    ) -> None:
        if framework not in {"torch", "numpy"}:
            raise InvalidArgument(f'framework must be "torch" or "numpy", not {framework!r}')
        self._rename = rename
        self._framework = framework
        settings = _core.EngineOptions(
            host_copy=host_copy,
            wants=(lambda tensor: rename(tensor) is not None) if rename else None,
            subscriber=subscriber_options(max_age, options, downloads, name, tag),
        )
        self._native = _core.EngineSubscriber(native_store(url), settings)
        weakref.finalize(self, self._native.stop_download)

    @property
    def version(self) -> Version | None:
        """What was last committed."""
        return version_of(self._native.version())

    def fetch(
        self,
        timeout: float = 0,
        *,
        sequence: int | None = None,
        step: int | None = None,
        tag: str | None = None,
        complete: bool = False,
    ) -> EngineUpdate | None:
        """Wait up to `timeout` for another version, and download it.

        Ranks that serve together should name one version, by its `sequence`, `step` or `tag`.
        NotFound is raised if that version does not come. `complete` asks for every tensor whole,
        even if nothing is new. With any of these, a store that is unavailable past `timeout`
        raises StoreError; otherwise the call returns None.
        """
        version = _core.VersionSelector(tag=tag, step=step, sequence=sequence)
        native = self._native.fetch(timeout, version, bool(complete))
        return EngineUpdate(native, self._rename, self._framework) if native else None
