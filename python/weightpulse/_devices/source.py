"""The trainer's side of a device: brings whole tensors, or only their changes, to the host."""

from collections.abc import Callable
from typing import Any

import torch

from weightpulse import _core
from weightpulse._devices.transfer import bits_of, download, mark, on_wire
from weightpulse._tensors.borrowed import Borrowed, Weights

Delivery = Callable[[_core.Intake], None]


def start(batch: Weights, cast: _core.Cast, held: dict[str, Any] | None, compare: bool) -> Delivery:
    """Start the copies, and return a function that waits for them and hands them to the core.

    `held` is brought up to date as a copy of the weights on the device. With `compare`, it holds
    the step that the core builds on, so only what differs from it moves.
    """
    tied: dict[torch.Tensor, list[str]] = {}
    for name, tensor in on_wire(batch, cast).items():
        tied.setdefault(tensor, []).append(name)
    whole: dict[str, torch.Tensor] = {}
    sparse: dict[str, dict[str, torch.Tensor]] = {}
    for tensor, names in tied.items():
        positions = (
            _changed(tensor, [held.get(name) for name in names]) if held and compare else None
        )
        if positions is None:
            whole.update(dict.fromkeys(names, download(tensor)))
        else:
            lists = {
                "positions": download(positions),
                "values": download(bits_of(tensor)[positions]),
            }
            sparse.update(dict.fromkeys(names, lists))
        if held is not None:
            held.update(dict.fromkeys(names, tensor.clone()))
    waits = [mark(device) for device in {tensor.device for tensor in tied}]

    # `batch` stays alive until its copies are done.
    def deliver(intake: _core.Intake, _batch: Weights = batch) -> None:
        for wait in waits:
            wait()
        for name, lists in sparse.items():
            borrowed = Borrowed(lists, writable=False)
            intake.add_changes(name, borrowed.tensors)
        if whole:
            borrowed = Borrowed(whole, writable=False)
            intake.add(borrowed.tensors)

    return deliver


def _changed(new: torch.Tensor, olds: list[torch.Tensor | None]) -> torch.Tensor | None:
    """None if the tensor is new in some way, or would cost less to move whole."""
    old = olds[0]
    if old is None or any(each is not old for each in olds):
        return None
    if (old.dtype, old.shape, old.device) != (new.dtype, new.shape, new.device):
        return None
    differs = bits_of(new) != bits_of(old)
    if int(differs.count_nonzero()) * (8 + new.element_size()) > new.nbytes:
        return None
    return differs.nonzero().view(-1)
