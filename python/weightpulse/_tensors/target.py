"""Weights that are written in place, wherever they live."""

from collections.abc import Callable
from typing import Any

from weightpulse._errors import InvalidArgument
from weightpulse._tensors.borrowed import (
    Borrowed,
    Transform,
    Weights,
    has_memory,
    transformed,
)
from weightpulse._tensors.places import Addresses


class Target:
    """Gives the core the memory of every tensor.

    `read_back` and `stage` implement the core's Mirror, for a subclass that keeps copies.
    """

    def __init__(self, weights: Weights, transform: Transform | None = None) -> None:
        self.weights = viewed(weights, transform)
        originals = weights.items() if transform else ()
        self.originals = Addresses({name: each for name, each in originals if has_memory(each)})
        self._borrowed = Borrowed(self.weights, writable=True)
        self.tensors = self._borrowed.tensors

    def check_in_place(self) -> None:
        self.originals.check()
        self._borrowed.addresses.check()

    def join_streams(self) -> None:
        self._borrowed.join_streams()

    def own_names(self, names: list[str]) -> list[str]:
        """Translate the stream's `names` into the caller's names for the tensors that hold them."""
        return names

    def read_back(self) -> list[str]:
        return []

    def stage(self, names: list[str]) -> Callable[[], None] | None:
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
