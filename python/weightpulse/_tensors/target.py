"""Weights that are written in place, wherever they live."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from weightpulse import _core
from weightpulse._errors import InvalidArgument
from weightpulse._tensors.borrowed import (
    Addresses,
    Borrowed,
    Transform,
    Weights,
    has_memory,
    is_on_device,
    transformed,
)

if TYPE_CHECKING:
    from weightpulse._devices.mirror import Mirror


class Target:
    """Gives the core host memory for every tensor: its own, or a copy if it is on a device.

    `read_back` and `stage` are those of the core's Mirror.
    """

    def __init__(self, weights: Weights, transform: Transform | None = None) -> None:
        self.originals = Addresses()
        self.weights = viewed(weights, transform)
        if transform:
            for name, tensor in weights.items():
                if has_memory(tensor):
                    self.originals.watch(name, tensor)
        self._mirror: Mirror | None = None
        if far := {name: tensor for name, tensor in self.weights.items() if is_on_device(tensor)}:
            from weightpulse._devices.mirror import Mirror

            self._mirror = Mirror(far)
        near = self._mirror.weights if self._mirror else {}
        self._borrowed = Borrowed({**self.weights, **near}, writable=True)
        self.tensors = self._borrowed.tensors

    def check_in_place(self) -> None:
        self.originals.check()
        self._borrowed.addresses.check()
        if self._mirror:
            self._mirror.addresses.check()

    def own_names(self, names: list[str]) -> list[str]:
        """What the caller calls the tensors that hold these of the stream."""
        return names

    def read_back(self) -> list[str]:
        if self._mirror:
            self._mirror.read()
        return []

    def stage(
        self, names: list[str], update: _core.Update | None, from_anchor: bool
    ) -> Callable[[], None] | None:
        if self._mirror and update:
            return self._mirror.stage(names, update, whole=from_anchor)
        return None


def viewed(weights: Weights, transform: Transform | None) -> Weights:
    """Apply a transform that may give only views."""

    def checked(name: str, tensor: Any) -> Weights:
        views = transformed({name: tensor}, transform)
        for made, view in views.items():
            if not _is_view(view, tensor):
                raise InvalidArgument(
                    f'transform made "{made}" as a copy of "{name}", which cannot be patched; '
                    "return a view, or use EngineSubscriber"
                )
        return views

    return dict(transformed(weights, transform and checked).items())


def _is_view(view: Any, tensor: Any) -> bool:
    def start(each: Any) -> int:
        return int(each.data_ptr() if hasattr(each, "data_ptr") else each.ctypes.data)

    return bool(view.nbytes == 0 or 0 <= start(view) - start(tensor) <= tensor.nbytes - view.nbytes)
