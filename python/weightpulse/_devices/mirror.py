"""The worker's side of a device: the core patches a host mirror, and the changes follow."""

from collections.abc import Callable
from typing import Any

import torch

from weightpulse import _core
from weightpulse._devices.transfer import bits_of, host_like, mark
from weightpulse._errors import InvalidArgument
from weightpulse._tensors.borrowed import Addresses, Weights, tie_key
from weightpulse._tensors.decoded import positions_and_values


class Mirror:
    """Copies whole storages, so that the core sees every tie and overlap that the device has."""

    def __init__(self, weights: Weights) -> None:
        self._far = {name: tensor.detach() for name, tensor in weights.items()}
        self._storages: dict[object, tuple[torch.Tensor, torch.Tensor]] = {}
        self.addresses = Addresses()
        self.weights = {name: self._mirror(name, tensor) for name, tensor in weights.items()}

    @torch.inference_mode()
    def read(self) -> None:
        """Take the device's real bytes."""
        for far, near in self._storages.values():
            near.copy_(far)

    def stage(self, changed: list[str], update: _core.Update, *, whole: bool) -> Callable[[], None]:
        """Return a function that does to the device what `update` has done to the mirror."""
        names = {tie_key(self._far[name]): name for name in changed if name in self._far}
        staged = {
            name: None if whole else self._pinned(name, update.changes(name))
            for name in names.values()
        }

        @torch.inference_mode()
        def write() -> None:
            for name, lists in staged.items():
                far = bits_of(self._far[name])
                if lists is None:
                    far.copy_(bits_of(self.weights[name]))
                else:
                    positions, values = (each.to(far.device, non_blocking=True) for each in lists)
                    far.index_copy_(0, positions, values)
            # Once this returns, work on any stream sees the new weights.
            for device in {self._far[name].device for name in staged}:
                mark(device)()

        return write

    def _pinned(self, name: str, changes: dict[str, Any]) -> list[torch.Tensor] | None:
        positions, values = positions_and_values(changes, "torch")
        if positions is None:
            return None
        device = self._far[name].device
        return [host_like(each, device).copy_(each) for each in (positions, bits_of(values))]

    def _mirror(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
            raise InvalidArgument(
                f'tensor "{name}" is not contiguous, so it cannot be written in place'
            )
        self.addresses.watch(name, tensor)
        storage = tensor.untyped_storage()
        key = (tensor.device, storage.data_ptr())
        if key not in self._storages:
            far = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)
            self._storages[key] = far, torch.empty_like(far, device="cpu")
        start = tensor.data_ptr() - storage.data_ptr()
        return (
            self._storages[key][1][start : start + tensor.nbytes]
            .view(tensor.dtype)
            .view(tensor.shape)
        )
