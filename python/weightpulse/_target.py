"""Weights that are written in place, wherever they live."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from weightpulse import _core
from weightpulse._errors import Conflict, InvalidArgument
from weightpulse._tensors import (
    Addresses,
    Borrowed,
    Transform,
    Weights,
    has_memory,
    is_on_device,
    transformed,
)

if TYPE_CHECKING:
    from weightpulse._device_target import Mirror


class Target:
    """Gives the core host memory for every tensor: its own, or a mirror if it is on a device."""

    def __init__(self, weights: Weights, transform: Transform | None = None) -> None:
        self._originals = Addresses()
        weights = transformed(weights, transform and self._views_only(transform))
        self._mirror: Mirror | None = None
        if far := {name: tensor for name, tensor in weights.items() if is_on_device(tensor)}:
            from weightpulse._device_target import Mirror

            self._mirror = Mirror(far)
            weights = {**weights, **self._mirror.weights}
        self._borrowed = Borrowed(weights, writable=True)
        self.tensors = self._borrowed.tensors
        self.is_mixed = False  # A device is behind its mirror.

    def check_in_place(self) -> None:
        self._originals.check()
        self._borrowed.addresses.check()
        if self._mirror:
            self._mirror.addresses.check()

    def refresh(self) -> None:
        """Let the core see the real bytes."""
        self.check_in_place()
        if self._mirror:
            self._mirror.read()

    def stage(
        self, update: _core.Update | _core.StreamUpdate, *, whole: bool
    ) -> Callable[[], None]:
        """Do all that can be done before the pause, and return the function that commits."""
        write = self._mirror.stage(update, whole=whole) if self._mirror else None

        def commit() -> None:
            self.check_in_place()
            was_mixed, self.is_mixed = self.is_mixed, write is not None
            try:
                update.commit()
            except Conflict:
                self.is_mixed = was_mixed
                raise
            if write:
                write()
            self.is_mixed = False

        return commit

    def _views_only(self, transform: Transform) -> Transform:
        def checked(name: str, tensor: Any) -> Weights:
            if has_memory(tensor):
                self._originals.watch(name, tensor)
            views = transformed({name: tensor}, transform)
            for made, view in views.items():
                if not _is_view(view, tensor):
                    raise InvalidArgument(
                        f'transform made "{made}" as a copy of "{name}", which cannot be patched; '
                        "return a view, or use EngineSubscriber"
                    )
            return views

        return checked


def _is_view(view: Any, tensor: Any) -> bool:
    def start(each: Any) -> int:
        return int(each.data_ptr() if hasattr(each, "data_ptr") else each.ctypes.data)

    return bool(view.nbytes == 0 or 0 <= start(view) - start(tensor) <= tensor.nbytes - view.nbytes)
