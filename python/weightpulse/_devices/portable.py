"""The core's Device in torch operations, for any accelerator that has no backend of its own."""

import bisect
import threading

import torch

from weightpulse._devices.bits import INTEGERS
from weightpulse._errors import Conflict

Pair = tuple[int, int]

# Not every device has flat addresses, so storages get made-up ones, above any host address.
_FIRST_ADDRESS = 1 << 62


def wait_for(device: torch.device) -> int:
    """Wait for this thread's current stream. Return its CUDA handle, or 0 on other devices."""
    if device.type == "cuda":
        stream = torch.cuda.current_stream(device)
        stream.synchronize()
        return int(stream.cuda_stream)
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return 0


class PortableDevice:
    """Reads and writes the storages of some tensors on one device, and keeps them alive."""

    def __init__(self) -> None:
        self._start_of: dict[int, int] = {}
        self._starts = [_FIRST_ADDRESS]
        self._storages: list[torch.UntypedStorage] = []
        self._lock = threading.Lock()
        self._is_suspended = False

    def address_of(self, tensor: torch.Tensor) -> int:
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in self._start_of:
            self._start_of[storage.data_ptr()] = self._starts[-1]
            self._starts.append(self._starts[-1] + (storage.nbytes() // 64 + 1) * 64)
            self._storages.append(storage)
        offset = int(tensor.storage_offset()) * tensor.element_size()
        return self._start_of[storage.data_ptr()] + offset

    def suspend(self, is_suspended: bool) -> None:
        with self._lock:
            self._is_suspended = is_suspended

    def read(self, address: int, width: int, shape: Pair, strides: Pair, out: memoryview) -> None:
        with self._lock:
            rows = self._from(address, width).as_strided(shape, strides)
            _on_host(out, width).view(shape).copy_(rows)

    def write(self, address: int, width: int, shape: Pair, strides: Pair, data: memoryview) -> None:
        with self._lock:
            rows = self._from(address, width).as_strided(shape, strides)
            rows.copy_(_on_host(data, width).view(shape))
            wait_for(rows.device)

    def scatter(self, address: int, width: int, positions: memoryview, values: memoryview) -> None:
        with self._lock:
            flat = self._from(address, width)
            flat[_on_host(positions, 8).to(flat.device)] = _on_host(values, width).to(flat.device)
            wait_for(flat.device)

    def _from(self, address: int, width: int) -> torch.Tensor:
        """The integers from `address` to the end of its storage."""
        if self._is_suspended:
            raise Conflict("the model's memory has been given back")
        index = bisect.bisect(self._starts, address) - 1
        storage, start = self._storages[index], (address - self._starts[index]) // width
        flat = torch.empty(0, dtype=INTEGERS[width], device=storage.device)
        return flat.set_(storage, start, (storage.nbytes() // width - start,), (1,))


def _on_host(data: memoryview, width: int) -> torch.Tensor:
    return torch.frombuffer(data, dtype=INTEGERS[width])
