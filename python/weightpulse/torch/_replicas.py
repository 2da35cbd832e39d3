"""Finds ranks that give different bits for the same part of a tensor."""

import json
from collections.abc import Container
from typing import Any

from weightpulse import _core
from weightpulse._errors import BaseMismatch
from weightpulse._tensors.borrowed import Borrowed, Description
from weightpulse.torch._group import Group
from weightpulse.torch._shards import Shards


class Replicas:
    """The checksums of one step, at the wire dtype. With no `execution`, it does nothing."""

    def __init__(
        self, execution: _core.Execution | None, cast: _core.Cast, exempt: Container[str]
    ) -> None:
        self._execution, self._cast, self._exempt = execution, cast, exempt
        self._digests: list[tuple[str, str, str]] = []

    def note_shards(self, shards: Shards) -> None:
        for tensor, offset in zip(shards.tensors, shards.offsets, strict=True):
            self._note(tensor, offset)

    def note_tensor(self, name: str, place: object, tensor: Any) -> None:
        if self._execution:
            borrowed = Borrowed({name: tensor}, writable=False)
            self._note(borrowed.tensors[0], place)

    def judge(self, group: Group) -> None:
        """Every rank calls it, and all raise BaseMismatch if any two differ."""
        if not self._execution:
            return
        firsts: dict[tuple[str, str], tuple[str, int]] = {}
        differing: dict[str, tuple[int, int]] = {}
        for rank, message in enumerate(group.native.exchange(json.dumps(self._digests).encode())):
            for name, place, digest in json.loads(message):
                expected, first = firsts.setdefault((name, place), (digest, rank))
                if digest != expected:
                    differing.setdefault(name, (first, rank))
        if not differing:
            return
        name, (first, other) = min(differing.items())
        more = f", as do {len(differing) - 1} more" if len(differing) > 1 else ""
        raise BaseMismatch(
            f'tensor "{name}" differs between ranks {first} and {other}{more}; '
            "if it is a shard of a larger one, give it as a weightpulse.torch.Shard"
        )

    def _note(self, tensor: Description, place: object) -> None:
        name, dtype, _, address, size, device = tensor
        if not self._execution or not size or name in self._exempt:
            return
        is_cast = _core.framework_dtype(dtype) == "float32" and not self._cast.keeps(name)
        flat = ("float32", (size // 4,)) if is_cast else ("uint8", (size,))
        digest = _core.digest(
            [("", *flat, address, size, device)],
            self._execution,
            _core.Cast(dtype=self._cast.dtype),
        )
        self._digests.append((name, f"{place} {size}", digest[:16]))
