"""Chooses how the core reaches a tensor: through the CUDA backend, or by the portable path."""

import functools

import torch
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from weightpulse import _core
from weightpulse._devices.bits import as_integers
from weightpulse._devices.portable import PortableDevice, wait_for
from weightpulse._errors import logger


def on_nvidia(tensor: torch.Tensor) -> tuple[int, int] | None:
    """Return the GPU's number and the tensor's address, or None unless the GPU is NVIDIA's.

    torch calls AMD's GPUs "cuda" too, but DLPack does not.
    """
    return _core.cuda_place(to_dlpack(as_integers(tensor))) if tensor.is_cuda else None


@functools.cache
def has_backend(gpu: int) -> bool:
    """Whether the CUDA backend works on this GPU.

    Raises IoError if the GPU is too full to tell. Errors are not cached, so the next call retries.
    """
    if fault := _core.cuda_fault(gpu):
        logger.warning(
            "%s. GPU %d takes the portable path, which is far slower and ignores diff_on_device",
            fault,
            gpu,
        )
    return not fault


class Devices:
    """One handle for each device that some tensors are on."""

    def __init__(self) -> None:
        self._gpus: dict[int, tuple[torch.device, _core.Device]] = {}
        self._others: dict[torch.device, tuple[PortableDevice, _core.Device]] = {}

    @property
    def holds_memory(self) -> bool:
        return bool(self._others)

    def reach(self, tensor: torch.Tensor) -> tuple[int, _core.Device]:
        """Return the tensor's address and device. Call `join_streams` before the core uses them."""
        if (place := on_nvidia(tensor.detach())) and has_backend(place[0]):
            gpu, address = place
            if gpu not in self._gpus:
                self._gpus[gpu] = tensor.device, _core.Device.cuda(gpu)
            return address, self._gpus[gpu][1]
        if tensor.device not in self._others:
            portable = PortableDevice()
            self._others[tensor.device] = portable, _core.Device.portable(portable)
        portable, handle = self._others[tensor.device]
        return portable.address_of(tensor), handle

    def join_streams(self) -> None:
        """Have the core's next work follow all that is on this thread's current streams.

        This call also waits for those streams, since another thread may choose others meanwhile.
        """
        for device, handle in self._gpus.values():
            handle.use_stream(wait_for(device))
        for device in self._others:
            wait_for(device)

    def suspend(self, is_suspended: bool) -> None:
        """Forbid or allow access to the devices' memory, which a sleeping engine unmaps."""
        for _, handle in self._gpus.values():
            handle.suspend(is_suspended)
        for portable, _ in self._others.values():
            portable.suspend(is_suspended)
