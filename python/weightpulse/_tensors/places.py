"""Tells whether tensors are still at the same addresses.

A large MoE has 100,000 tensors, so each property is read with one `map`, not a Python loop.
"""

import sys
from collections.abc import Iterable
from operator import attrgetter
from typing import Any

from weightpulse import _core
from weightpulse._errors import InvalidArgument

_size_of = attrgetter("nbytes")


def places_of(tensors: list[Any]) -> object:
    """Return a key that stays equal only while the tensors view the same memory in the same way.

    Returns None unless all are plain torch tensors, or all are NumPy arrays.
    """
    kinds = set(map(type, tensors))
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    questions: list[Any] = [attrgetter("dtype"), attrgetter("shape")]
    if numpy and kinds == {numpy.ndarray}:
        questions += [_core.address_of, attrgetter("strides")]
        return [list(map(question, tensors)) for question in questions]
    if not (torch and kinds <= {torch.Tensor, torch.nn.Parameter}):
        return None
    plain = torch.Tensor
    questions += [plain.data_ptr, plain.stride, plain.get_device, plain.is_neg, plain.is_conj]
    try:
        return _storage_sizes(tensors), [list(map(question, tensors)) for question in questions]
    except RuntimeError:  # Sparse and nested tensors lack some of these properties.
        return None


def _storage_sizes(tensors: Iterable[Any]) -> list[int]:
    torch = sys.modules["torch"]
    return list(map(torch.UntypedStorage.nbytes, map(torch.Tensor.untyped_storage, tensors)))


class Addresses:
    """Remembers where tensors are, since their memory may be moved, shrunk or freed."""

    def __init__(self, tensors: dict[str, Any] | None = None) -> None:
        numpy = sys.modules.get("numpy")
        self._tensors: dict[str, Any] = {}
        self._arrays: dict[str, Any] = {}  # The NumPy arrays that own the memory.
        for name, tensor in (tensors or {}).items():
            owner = tensor
            while numpy and isinstance(owner, numpy.ndarray) and tensor.nbytes:
                self._arrays[name], owner = owner, owner.base
            if name not in self._arrays and tensor.nbytes:
                self._tensors[name] = tensor
        # While a storage is held, no other can take its address.
        self._storages = [tensor.untyped_storage() for tensor in self._tensors.values()]
        self._first = self._look()

    def check(self) -> None:
        if (now := self._look()) == self._first:
            return
        names = [*self._tensors, *self._arrays]
        for name, address, size, first, most in zip(names, *now, *self._first, strict=True):
            if address != first or size < most:
                raise InvalidArgument(
                    f'tensor "{name}" has moved in memory, or shrunk; attach the weights again'
                )

    def _look(self) -> tuple[list[int], list[int]]:
        addresses: list[int] = []
        sizes: list[int] = []
        if self._tensors:
            addresses += map(sys.modules["torch"].Tensor.data_ptr, self._tensors.values())
            sizes += _storage_sizes(self._tensors.values())
        addresses += map(_core.address_of, self._arrays.values())
        sizes += map(_size_of, self._arrays.values())
        return addresses, sizes
