"""The worker's end of a stream, for a model in any layout."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from weightpulse import _core
from weightpulse._api.engine import Proof
from weightpulse._api.patch import StrPath
from weightpulse._api.store import Location, native_store
from weightpulse._api.stream import StreamOptions, Version, version_of
from weightpulse._api.subscriber import Synced, subscriber_options, synced_of
from weightpulse._engines.model import PlacedModel, TracedModel
from weightpulse._errors import InvalidArgument
from weightpulse._tensors.placements import Placement
from weightpulse.torch._group import Group

if TYPE_CHECKING:
    from typing_extensions import Unpack


class PlacedUpdate:
    """A version that is downloaded, decoded and proved, but not yet written.

    Attributes:
        is_empty: The model already holds this version, so `commit` needs no pause.
        is_complete: `commit` has the model load every tensor, in place of writing the changes.
    """

    def __init__(self, native: _core.PlacedUpdate, model: PlacedModel) -> None:
        self._native, self._model = native, model
        self.info: Synced = synced_of(native.info())
        self.version: Version = self.info.version
        self.is_empty: bool = native.is_empty()
        self.is_complete: bool = native.is_complete()

    def commit(self) -> None:
        """Write the version. Call this on every rank, while the model is not in use.

        Raises Conflict, writing nothing, unless this is the update that was fetched last.
        """
        self._model.devices.join_streams()
        self._native.commit()
        self.info = synced_of(self._native.info())


class PlacedSubscriber:
    """Keeps a model that fuses or shards its weights in step with a stream, and proves its memory.

    Every rank of `group` makes the same calls, and they fail together.

    Args:
        model: Placements, which are taken as they are. Or a module with a `load_weights` method
            that takes names and tensors. That method is traced on a copy of the module. Where it
            does more than move elements, the copy builds each layer aside.
        unused: With placements, the stream's tensors that no rank holds.
        started_from: The checkpoint that the model was loaded from, which spares an anchor.
        frozen: Names or globs of the tensors of `started_from` that the stream may lack.
        host_copy: As for EngineSubscriber. By default the subscriber makes a temporary one if
            it needs one.
        name: As for Subscriber, and so is `tag`. The first rank reports for all.
    """

    def __init__(
        self,
        url: Location,
        model: Iterable[Placement] | torch.nn.Module,
        *,
        group: dist.ProcessGroup | None = None,
        unused: Iterable[str] = (),
        started_from: StrPath | None = None,
        frozen: str | Iterable[str] = (),
        host_copy: StrPath | None = None,
        max_age: float | None = None,
        downloads: StrPath | None = None,
        name: str | None = None,
        tag: str | None = None,
        **options: Unpack[StreamOptions],
    ) -> None:
        if isinstance(model, torch.nn.Module):
            if not hasattr(model, "load_weights"):
                raise InvalidArgument("the module has no load_weights method; use a Subscriber")
            placed: PlacedModel = TracedModel(model)
        else:
            placed = model if isinstance(model, PlacedModel) else PlacedModel(model, unused)
        settings = _core.PlacedOptions(
            host_copy=host_copy,
            started_from=started_from,
            frozen=[frozen] if isinstance(frozen, str) else list(frozen),
            subscriber=subscriber_options(max_age, options, downloads, name, tag),
        )
        self._group, self._model = Group(group), placed
        self._stop: Callable[[], bool] | None = None
        self._native = _core.PlacedSubscriber(
            native_store(url), placed, settings, self._group.native
        )
        weakref.finalize(self, self._native.stop_download)

    @property
    def version(self) -> Version | None:
        """What was last committed. None at first, and once the model is found altered."""
        return version_of(self._native.version())

    def fetch(
        self,
        timeout: float = 0,
        *,
        sequence: int | None = None,
        step: int | None = None,
        tag: str | None = None,
        complete: bool = False,
    ) -> PlacedUpdate | None:
        """As EngineSubscriber.fetch, but a named version always gives an update.

        The call reads all of the model, which may stay in use, and the update repairs any damage.
        """
        if self._group.size > 1:
            self._group.transport.reserve()
        version = _core.VersionSelector(tag=tag, step=step, sequence=sequence)
        self._model.devices.join_streams()
        native = self._native.fetch(timeout, version, bool(complete), self._stop)
        return PlacedUpdate(native, self._model) if native else None

    def prove(self) -> Proof:
        """Read all of the model, and raise BaseMismatch unless it holds `version`."""
        self._model.devices.join_streams()
        return Proof(**self._native.prove())
