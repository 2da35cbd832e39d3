"""Carries the core's messages over a process group, as uint8, which every backend takes."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from weightpulse import _core
from weightpulse._devices.bits import as_integers
from weightpulse._errors import InvalidArgument

_BUFFER_BYTES = 8 << 20
_FIRST_ROUND_BYTES = 256
Pieces = list[tuple[int, torch.Tensor]]
Result = TypeVar("Result")


class Transport:
    """Moves bytes through one buffer, so that no rank can run out of device memory halfway."""

    def __init__(self, group: dist.ProcessGroup | None, rank: int, size: int) -> None:
        self._group, self._rank, self._size = group, rank, size
        self._slot = max(_FIRST_ROUND_BYTES, _BUFFER_BYTES // (size + 1))
        self._buffer = torch.empty(0, dtype=torch.uint8, device="meta")

    @torch.inference_mode(False)
    def reserve(self) -> None:
        """Put the buffer on the caller's current device. The other methods run on any thread."""
        on_cpu = "gloo" in dist.get_backend_config(self._group)
        kind = None if on_cpu else torch.accelerator.current_accelerator()
        device = torch.empty(0, device=kind or "cpu").device
        if self._buffer.device != device:
            size = self._slot * (self._size + 1)
            self._buffer = torch.empty(size, dtype=torch.uint8, device=device)

    def all_gather(self, own: bytes) -> list[bytes]:
        message = len(own).to_bytes(8, "little") + own
        received = self._gather(message[:_FIRST_ROUND_BYTES], _FIRST_ROUND_BYTES)
        ends = [8 + int.from_bytes(each[:8], "little") for each in received]
        for start in range(_FIRST_ROUND_BYTES, max(ends), self._slot):
            length = min(self._slot, max(ends) - start)
            more = self._gather(message[start : start + length], length)
            for each, part, end in zip(received, more, ends, strict=True):
                each += part[: max(0, end - start)]
        return [bytes(each[8:end]) for each, end in zip(received, ends, strict=True)]

    def transfer(self, source: int, data: Any, receivers: list[int]) -> None:
        """Copy the source's `data` over each receiver's. The other ranks pass empty `data`."""
        for start in range(0, len(data), len(self._buffer)):
            host = torch.frombuffer(data[start : start + len(self._buffer)], dtype=torch.uint8)
            chunk = self._buffer[: len(host)]
            if self._rank == source:
                chunk.copy_(host)
            if len(receivers) == self._size - 1:
                dist.broadcast(chunk, group=self._group, group_src=source)
            elif self._rank == source:
                for receiver in receivers:
                    dist.send(chunk, group=self._group, group_dst=receiver)
            else:
                dist.recv(chunk, group=self._group, group_src=source)
            if self._rank != source:
                host.copy_(chunk)

    def all_to_all(self, outgoing: Pieces, incoming: Pieces, meet: Callable[[], object]) -> None:
        """Copy each outgoing tensor into its rank's next incoming one. Both are in rank order.

        A failure inside the collective cannot be announced, so the ranks `meet` once all is ready.
        """
        sent, sent_sizes, sources = self._packed(outgoing)
        received, received_sizes, targets = self._packed(incoming)
        for (_, tensor), place in zip(outgoing, sources, strict=True):
            place.copy_(as_integers(tensor))
        meet()
        dist.all_to_all_single(received, sent, received_sizes, sent_sizes, group=self._group)
        for (_, tensor), place in zip(incoming, targets, strict=True):
            as_integers(tensor).copy_(place)

    def _packed(self, pieces: Pieces) -> tuple[torch.Tensor, list[int], list[torch.Tensor]]:
        """Return one buffer for `pieces`, its bytes for each rank, and its view for each piece."""
        sizes = [0] * self._size
        for rank, tensor in pieces:
            sizes[rank] += tensor.nbytes
        buffer = torch.empty(sum(sizes), dtype=torch.uint8, device=self._buffer.device)
        parts = buffer.split([tensor.nbytes for _, tensor in pieces]) if pieces else ()
        bits = [as_integers(tensor) for _, tensor in pieces]
        places = [part.view(t.dtype).view(t.shape) for part, t in zip(parts, bits, strict=True)]
        return buffer, sizes, places

    def _gather(self, own: bytes, length: int) -> list[bytearray]:
        sent, *slots = self._buffer[: length * (self._size + 1)].split(length)
        sent.copy_(torch.frombuffer(bytearray(own.ljust(length, b"\0")), dtype=torch.uint8))
        dist.all_gather(slots, sent, group=self._group)
        data = bytearray(length * self._size)
        torch.frombuffer(data, dtype=torch.uint8).copy_(self._buffer[length:][: len(data)])
        return [data[start : start + length] for start in range(0, len(data), length)]


class Group:
    """Ranks count within the group. With no process group, this process is the only rank."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        is_distributed = group is not None or dist.is_initialized()
        self.rank = group.rank() if group else dist.get_rank() if is_distributed else 0
        self.size = group.size() if group else dist.get_world_size() if is_distributed else 1
        self.transport = Transport(group, self.rank, self.size)
        self._process = os.getpid()
        self.native = (
            _core.Group(self.rank, self.transport.all_gather) if self.size > 1 else _core.Group()
        )

    def together(self, work: Callable[[], Result]) -> Result:
        """Run `work` on every rank. If `work` raises on any rank, all ranks raise."""
        if self.size > 1:
            if os.getpid() != self._process:
                raise InvalidArgument("a forked child cannot act as one of its parent's ranks")
            self.transport.reserve()
        return self.native.together(work)  # type: ignore[return-value]
