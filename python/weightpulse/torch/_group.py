"""Bytes over a process group, as a length and then uint8, which every backend takes."""

import json
from collections.abc import Callable
from typing import TypeVar

import torch
import torch.distributed as dist

from weightpulse import _errors

_CHUNK_BYTES = 64 << 20
Result = TypeVar("Result")


class Group:
    """Ranks count within the group. With no process group, this process is the only rank."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self._group = group
        is_distributed = group is not None or dist.is_initialized()
        self.rank = group.rank() if group else dist.get_rank() if is_distributed else 0
        self.size = group.size() if group else dist.get_world_size() if is_distributed else 1
        self._on_cpu = not is_distributed or "gloo" in dist.get_backend_config(group)

    def all_gather(self, own: bytes) -> list[bytes]:
        if self.size == 1:
            return [own]
        sizes = [
            int(each) for each in self._gather(torch.tensor([len(own)], device=self._device()))
        ]
        if not any(sizes):
            return [b""] * self.size
        padded = self._gather(self._tensor(own.ljust(max(sizes), b"\0")))
        return [_bytes(each)[:size] for each, size in zip(padded, sizes, strict=True)]

    def send(self, data: bytes, source: int, receivers: list[int]) -> bytes:
        """Every rank calls this. The receivers get the source's bytes, and the others none."""
        size = torch.tensor([len(data)], device=self._device())
        dist.broadcast(size, group=self._group, group_src=source)
        if self.rank != source and self.rank not in receivers:
            return b""
        received = []
        for start in range(0, int(size), _CHUNK_BYTES):
            if self.rank == source:
                chunk = self._tensor(data[start : start + _CHUNK_BYTES])
            else:
                length = min(_CHUNK_BYTES, int(size) - start)
                chunk = torch.empty(length, dtype=torch.uint8, device=self._device())
            if len(receivers) == self.size - 1:
                dist.broadcast(chunk, group=self._group, group_src=source)
            elif self.rank == source:
                for receiver in receivers:
                    dist.send(chunk, group=self._group, group_dst=receiver)
            else:
                dist.recv(chunk, group=self._group, group_src=source)
            if self.rank != source:
                received.append(_bytes(chunk))
        return b"".join(received)

    def together(self, work: Callable[[], Result]) -> Result:
        """Run `work` on every rank. If it fails on any, raise on all, so that none waits."""
        try:
            result = work()
        except Exception as error:
            self.all_gather(json.dumps([type(error).__name__, str(error)]).encode())
            raise
        for rank, failure in enumerate(self.all_gather(b"")):
            if failure:
                kind, message = json.loads(failure)
                own_kind = getattr(_errors, kind, None)
                raise (own_kind or _errors.Error)(
                    f"rank {rank}: {'' if own_kind else kind + ': '}{message}"
                )
        return result

    def _device(self) -> torch.device:
        accelerator = None if self._on_cpu else torch.accelerator.current_accelerator()
        return accelerator or torch.device("cpu")

    def _tensor(self, data: bytes) -> torch.Tensor:
        return torch.frombuffer(bytearray(data), dtype=torch.uint8).to(self._device())

    def _gather(self, own: torch.Tensor) -> list[torch.Tensor]:
        gathered = [torch.empty_like(own) for _ in range(self.size)]
        dist.all_gather(gathered, own, group=self._group)
        return gathered


def _bytes(tensor: torch.Tensor) -> bytes:
    data = bytearray(tensor.numel())
    torch.frombuffer(data, dtype=torch.uint8).copy_(tensor)
    return bytes(data)
