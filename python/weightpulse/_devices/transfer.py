"""Moves torch tensors between a device and the host. Every operation here also runs on a CPU.

Work goes on the device's current stream, after whatever the caller has put there.
"""

from collections.abc import Callable

import torch

from weightpulse import _core
from weightpulse._tensors.borrowed import Weights, is_on_device, tie_key, tied_groups

_CAST_ELEMENTS = 1 << 24
INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def as_integers(tensor: torch.Tensor) -> torch.Tensor:
    """A view as integers, which compare and copy exactly."""
    return tensor.view(INTEGERS.get(tensor.element_size(), torch.int64))


def bits_of(tensor: torch.Tensor) -> torch.Tensor:
    return as_integers(tensor.view(-1))


def host_like(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Host memory that `device` can copy to or from while the host works on."""
    pinned = device.type in {"cuda", "xpu"}
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=pinned)


def mark(device: torch.device) -> Callable[[], object]:
    """Return a function that waits for all that is now on the current stream."""
    if device.type == "cpu":
        return lambda: None
    event = torch.Event(device)
    event.record(torch.accelerator.current_stream(device))
    return event.synchronize


def download(tensor: torch.Tensor) -> torch.Tensor:
    """Start a copy to the host. It is ready once a later `mark` has passed."""
    return host_like(tensor, tensor.device).copy_(tensor, non_blocking=True)


def _narrow(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """torch rounds as the core does, but what it makes of a NaN varies."""
    out = torch.empty(tensor.shape, dtype=dtype, device=tensor.device)
    shift, quiet = (16, 0x7FC0) if dtype == torch.bfloat16 else (13, 0x7E00)
    parts = bits_of(out).split(_CAST_ELEMENTS), tensor.view(-1).split(_CAST_ELEMENTS)
    for narrow, wide in zip(*parts, strict=True):
        bits = bits_of(wide)
        nans = ((bits >> 16) & -0x8000) | ((bits & 0x7FFFFF) >> shift) | quiet
        narrow.copy_(torch.where(wide.isnan(), nans, bits_of(wide.to(dtype))))
    return out


def on_wire(weights: Weights, cast: _core.Cast) -> dict[str, torch.Tensor]:
    """Make torch tensors contiguous and cast them where they are. Tied ones stay one object."""
    dtype = getattr(torch, cast.dtype)
    made: dict[object, torch.Tensor] = {}
    result = {}
    for name, tensor in weights.items():
        narrows = tensor.dtype == torch.float32 != dtype and not cast.keeps(name)
        key = (tie_key(tensor), narrows)
        if key not in made:
            plain = tensor.detach().resolve_conj().resolve_neg().contiguous()
            made[key] = _narrow(plain, dtype) if narrows else plain
        result[name] = made[key]
    return result


def copy_to_host(weights: Weights, cast: _core.Cast) -> dict[str, torch.Tensor]:
    """Return a private copy of torch tensors at the wire dtype."""
    result = {}
    for group in tied_groups(weights):
        wire = on_wire(group, cast)
        copies = {tensor: download(tensor) for tensor in set(wire.values())}
        result.update({name: copies[tensor] for name, tensor in wire.items()})
    for device in {tensor.device for tensor in weights.values()}:
        mark(device)()
    return result


def within_reach(weights: Weights, cast: _core.Cast) -> Weights:
    """Replace the tensors that are on a device with host copies."""
    far = {name: tensor for name, tensor in weights.items() if is_on_device(tensor)}
    return {**weights, **copy_to_host(far, cast)}
