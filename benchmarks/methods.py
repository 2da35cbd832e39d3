"""weightpulse and the peers' encodings behind one interface, all on one thread.

verl's encoder is its own code. The other peers are written here from descriptions of their layouts,
with NumPy, zstd and OpenSSL doing every loop. Each works a tensor at a time, and leaves only the
final writes to its commit.
"""

import hashlib
import importlib.util
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import zstandard

import weightpulse
from inputs import Array, Weights, lanes

Commit = Callable[[], None]
Message = bytes | memoryview
Payload = Iterator[Message]

_compress = zstandard.ZstdCompressor(level=1).compress
_decompress = zstandard.ZstdDecompressor().decompress


class Method(ABC):
    name: str

    @abstractmethod
    def encode(self, old: Weights, new: Weights) -> Payload: ...

    @abstractmethod
    def prepare(self, payload: Payload, held: Weights) -> Commit: ...


class Weightpulse(Method):
    def __init__(self, codec: Literal["relative", "absolute"]) -> None:
        self.name = f"weightpulse {codec}"
        self.codec = codec

    def encode(self, old: Weights, new: Weights) -> Payload:
        yield bytes(weightpulse.diff(old, new, self.codec, threads=1))

    def prepare(self, payload: Payload, held: Weights) -> Commit:
        patch = weightpulse.Patch.from_bytes(next(payload))
        return weightpulse.prepare(patch, held, threads=1).commit


class PerTensor(Method):
    """One message for each tensor, which decodes to positions and the values to put there."""

    xors = False

    @abstractmethod
    def pack(self, old: Array, new: Array) -> Message: ...

    @abstractmethod
    def unpack(self, message: Message, held: Array) -> tuple[Array | slice, Array]: ...

    def encode(self, old: Weights, new: Weights) -> Payload:
        return (self.pack(old[name], new[name]) for name in sorted(old))

    def prepare(self, payload: Payload, held: Weights) -> Commit:
        names = sorted(held)
        edits = [self.unpack(next(payload), held[name]) for name in names]

        def commit() -> None:
            for name, (where, values) in zip(names, edits, strict=True):
                if self.xors:
                    lanes(held[name])[where] ^= values
                else:
                    lanes(held[name])[where] = values

        return commit


def changed(old: Array, new: Array) -> Array:
    """Return the positions that differ, comparing in blocks whose mask stays in cache."""
    a, b, block = lanes(old), lanes(new), 1 << 18
    found = [
        i + np.flatnonzero(a[i : i + block] != b[i : i + block]) for i in range(0, a.size, block)
    ]
    return np.concatenate(found) if found else np.zeros(0, np.intp)


def join(*arrays: Array) -> bytes:
    """Compress equally long arrays of unsigned integers, after a byte for the width of each."""
    return _compress(
        bytes(array.itemsize for array in arrays) + b"".join(array.tobytes() for array in arrays)
    )


def split(message: Message, count: int) -> list[Array]:
    data = _decompress(message)
    widths = data[:count]
    length = (len(data) - count) // sum(widths)
    return [
        np.frombuffer(data, f"u{widths[i]}", length, count + length * sum(widths[:i]))
        for i in range(count)
    ]


def narrow(values: Array, least: int) -> Array:
    return values.astype(np.min_scalar_type(max(int(values.max(initial=0)), least)))


class DenseCopy(PerTensor):
    name = "dense copy"

    def pack(self, old: Array, new: Array) -> Message:
        return lanes(new).data.cast("B")

    def unpack(self, message: Message, held: Array) -> tuple[Array | slice, Array]:
        return slice(None), np.frombuffer(message, lanes(held).dtype)


class Int32Positions(PerTensor):
    name = "int32 positions"

    def pack(self, old: Array, new: Array) -> Message:
        at = changed(old, new)
        return b"".join([at.astype(np.int32).data, lanes(new)[at].data])

    def unpack(self, message: Message, held: Array) -> tuple[Array | slice, Array]:
        count = len(message) // (4 + held.itemsize)
        return np.frombuffer(message, np.int32, count).astype(np.intp), np.frombuffer(
            message, lanes(held).dtype, count, 4 * count
        )


class Verl(Int32Positions):
    """Its worker is the plain scatter above: verl's own passes over every weight."""

    name = "verl's own encoder"

    @cached_property
    def _encoder(self) -> Any:
        # Importing the package would bring in Ray and every trainer.
        file = Path(sys.prefix, "verl/verl/checkpoint_engine/delta_sync/sparse_gather.py")
        spec = importlib.util.spec_from_file_location("sparse_gather", file)
        assert spec
        assert spec.loader
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        module.torch.set_num_threads(1)
        return module

    def pack(self, old: Array, new: Array) -> Message:
        before, after = (
            self._encoder.torch.from_numpy(lanes(side).view(f"i{side.itemsize}"))
            for side in (old, new)
        )
        at, values = self._encoder.shard_delta_indices(after, before, 0)
        return b"".join([at.int().numpy().data, values.numpy().data])


class DenseXor(PerTensor):
    name = "dense XOR + zstd"
    xors = True

    def pack(self, old: Array, new: Array) -> Message:
        return _compress((lanes(old) ^ lanes(new)).data)

    def unpack(self, message: Message, held: Array) -> tuple[Array | slice, Array]:
        return slice(None), np.frombuffer(_decompress(message), lanes(held).dtype)


class GapsXor(PerTensor):
    name = "gaps + XOR + zstd (NeMo RL)"
    xors = True

    def pack(self, old: Array, new: Array) -> Message:
        at = changed(old, new)
        return join(narrow(np.diff(at, prepend=-1) - 1, 0xFFFF), lanes(old)[at] ^ lanes(new)[at])

    def unpack(self, message: Message, held: Array) -> tuple[Array | slice, Array]:
        gaps, flips = split(message, 2)
        return np.cumsum(gaps.astype(np.intp) + 1) - 1, flips


class Paper(PerTensor):
    """Row and column gaps with new values. The worker hashes its weights after writing them."""

    name = "PULSE paper + SHA-256"

    @staticmethod
    def _sha256(weights: Weights) -> bytes:
        total = hashlib.sha256()
        for name in sorted(weights):
            total.update(lanes(weights[name]).data)
        return total.digest()

    @staticmethod
    def _columns(array: Array) -> int:
        return max(1, array.size // max(1, len(array))) if array.ndim > 1 else max(1, array.size)

    def pack(self, old: Array, new: Array) -> Message:
        at = changed(old, new)
        row, column = np.divmod(at, self._columns(old))
        down = np.diff(row, prepend=0)
        across = np.diff(column, prepend=0)
        across[down > 0] = column[down > 0]
        return join(narrow(down, 0xFF), narrow(across, 0xFFFF), lanes(new)[at])

    def unpack(self, message: Message, held: Array) -> tuple[Array | slice, Array]:
        down, across, values = split(message, 3)
        total = np.cumsum(across, dtype=np.intp)
        before_row = np.maximum.accumulate((total - across) * (down > 0))
        return np.cumsum(down, dtype=np.intp) * self._columns(held) + total - before_row, values

    def encode(self, old: Weights, new: Weights) -> Payload:
        yield from super().encode(old, new)
        yield self._sha256(new)

    def prepare(self, payload: Payload, held: Weights) -> Commit:
        write, expected = super().prepare(payload, held), next(payload)

        def commit() -> None:
            write()
            if self._sha256(held) != expected:
                raise ValueError("the hash differs")

        return commit


METHODS = [
    Weightpulse("relative"),
    Weightpulse("absolute"),
    Paper(),
    GapsXor(),
    DenseXor(),
    Int32Positions(),
    Verl(),
    DenseCopy(),
]
