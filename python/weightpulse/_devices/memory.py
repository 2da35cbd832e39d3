"""Lets the core read and write placements on a device, in batches that it bounds."""

import bisect
import threading
from collections.abc import Iterable

import torch

from weightpulse._devices.transfer import INTEGERS
from weightpulse._errors import Conflict

Pair = tuple[int, int]


class DeviceMemory:
    """The storages of some tensors on one device. It keeps them alive."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        storages = {each.untyped_storage().data_ptr(): each.untyped_storage() for each in tensors}
        self._starts = sorted(storages)
        self._storages = [storages[start] for start in self._starts]
        self._lock = threading.Lock()
        self._is_lent = False

    def lend(self, is_lent: bool) -> None:
        """While it is lent, as to a sleeping engine that has unmapped it, nothing touches it."""
        with self._lock:
            self._is_lent = is_lent

    def read(self, address: int, width: int, shape: Pair, strides: Pair, out: memoryview) -> None:
        with self._lock:
            rows = self._from(address, width).as_strided(shape, strides)
            _on_host(out, width).view(shape).copy_(rows)

    def write(self, address: int, width: int, shape: Pair, strides: Pair, data: memoryview) -> None:
        with self._lock:
            rows = self._from(address, width).as_strided(shape, strides)
            rows.copy_(_on_host(data, width).view(shape))

    def scatter(self, address: int, width: int, positions: memoryview, values: memoryview) -> None:
        with self._lock:
            flat = self._from(address, width)
            flat[_on_host(positions, 8).to(flat.device)] = _on_host(values, width).to(flat.device)

    def _from(self, address: int, width: int) -> torch.Tensor:
        """The integers from `address` to the end of its storage."""
        if self._is_lent:
            raise Conflict("the model's memory has been given back")
        index = bisect.bisect(self._starts, address) - 1
        storage, start = self._storages[index], (address - self._starts[index]) // width
        flat = torch.empty(0, dtype=INTEGERS[width], device=storage.device)
        return flat.set_(storage, start, (storage.nbytes() // width - start,), (1,))


def _on_host(data: memoryview, width: int) -> torch.Tensor:
    return torch.frombuffer(data, dtype=INTEGERS[width])
