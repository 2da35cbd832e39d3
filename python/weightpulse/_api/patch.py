"""Patches between weights in memory."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from typing import Literal

from weightpulse import _core
from weightpulse._errors import InvalidArgument
from weightpulse._publish.batches import whole_step
from weightpulse._publish.plan import first_plan, plan_step, settings_for
from weightpulse._tensors.borrowed import Borrowed, Model, Weights, dtype_name, is_module
from weightpulse._tensors.target import Target

Codec = Literal["relative", "absolute"]
StrPath = str | os.PathLike[str]


def cast_of(dtype: object, keep: str | Iterable[str]) -> _core.Cast:
    return _core.Cast(
        dtype=None if dtype is None else dtype_name(dtype),
        keep=[keep] if isinstance(keep, str) else list(keep),
    )


def diff_options(codec: Codec, cast: _core.Cast | None, threads: int | None) -> _core.DiffOptions:
    return _core.DiffOptions(codec=codec, cast=cast, execution=_core.Execution(threads=threads))


class Patch:
    """Takes weights from a base digest to a target digest. `bytes(patch)` encodes it.

    Attributes:
        base: The digest that it applies to, or None for an anchor.
        size: Its length in bytes, which `len` also gives.
        dense_bytes: The size of the weights that it stands for.
        changed: How many of the `elements` differ between base and target.
    """

    def __init__(self, native: _core.Patch) -> None:
        self._native = native
        summary = native.summary()
        self.codec: Codec = summary["codec"]
        self.base: str | None = summary["base"]
        self.target: str = summary["target"]
        self.size: int = summary["size"]
        self.dense_bytes: int = summary["dense_bytes"]
        self.changed: int = summary["changed"]
        self.elements: int = summary["elements"]

    @staticmethod
    def from_bytes(data: bytes | bytearray | memoryview) -> Patch:
        """Check every byte. Raises CorruptData or UnsupportedFormat."""
        return Patch(
            _core.Patch.from_bytes(data if type(data) is bytes else memoryview(data).tobytes())
        )

    @staticmethod
    def open(path: StrPath) -> Patch:
        """Read a file a piece at a time, checking each piece as it is used."""
        return Patch(_core.Patch.open(path))

    def __bytes__(self) -> bytes:
        return self._native.to_bytes()

    def __len__(self) -> int:
        return self.size

    def __reduce__(self) -> tuple[object, ...]:
        return Patch.from_bytes, (bytes(self),)

    def __repr__(self) -> str:
        route = f"{self.base[:8]}->{self.target[:8]}" if self.base else f"anchor {self.target[:8]}"
        return f"<Patch {route}: {self.changed} of {self.elements} elements, {self.size} bytes>"


class Update:
    """Decoded and verified changes that have not been written yet."""

    def __init__(self, native: _core.Update, weights: Target) -> None:
        self._native = native
        self._weights = weights
        self.target: str = native.target()

    @property
    def changed_tensors(self) -> list[str]:
        """The names of the tensors that `commit` writes to."""
        return self._native.changed_tensors()

    def commit(self) -> None:
        """Write the changes. This is the only part that needs a pause; repeating it is harmless.

        The weights must not have changed since `prepare`.
        """
        self._weights.check_in_place()
        self._weights.join_streams()
        self._native.commit()


def diff(
    old: Weights,
    new: Weights,
    codec: Codec = "relative",
    threads: int | None = None,
    *,
    dtype: object = None,
    keep: str | Iterable[str] = (),
) -> Patch:
    """Return the patch from `old` to `new`, which must have the same names, dtypes and shapes.

    With `dtype`, the float32 tensors of `new` are first rounded to "bfloat16" or "float16", except
    those whose names match a glob in `keep`.
    """
    before, after = Borrowed(old, writable=False), Borrowed(new, writable=False)
    cast = cast_of(dtype, keep)
    return Patch(_core.diff(before.tensors, after.tensors, diff_options(codec, cast, threads)))


def anchor(
    weights: Weights,
    threads: int | None = None,
    *,
    dtype: object = None,
    keep: str | Iterable[str] = (),
) -> Patch:
    """Return all of `weights`, compressed, as a patch that needs no base."""
    borrowed, cast = Borrowed(weights, writable=False), cast_of(dtype, keep)
    return Patch(_core.anchor(borrowed.tensors, diff_options("relative", cast, threads)))


def prepare(patch: Patch | Sequence[Patch], weights: Weights, threads: int | None = None) -> Update:
    """Decode a patch, or several in a row, and prove the result from the real bytes.

    Writes nothing. Raises BaseMismatch, SchemaMismatch or CorruptData.
    """
    patches = list(patch) if isinstance(patch, (list, tuple)) else [patch]
    natives = [each._native for each in patches if isinstance(each, Patch)]
    if len(natives) != len(patches):
        raise InvalidArgument(
            "expected a Patch or a list of them; see Patch.from_bytes and Patch.open"
        )
    target = Target(weights)
    native = _core.prepare(natives, target.tensors, _core.Execution(threads=threads))
    return Update(native, target)


def apply(patch: Patch | Sequence[Patch], weights: Weights, threads: int | None = None) -> None:
    """Patch `weights` in place, or raise and leave them untouched."""
    prepare(patch, weights, threads).commit()


def digest(
    weights: Model | StrPath,
    threads: int | None = None,
    *,
    dtype: object = None,
    keep: str | Iterable[str] = (),
) -> str:
    """Return the identity of weights, a module or a checkpoint, as they would be published."""
    execution, cast = _core.Execution(threads=threads), cast_of(dtype, keep)
    if isinstance(weights, (str, os.PathLike)):
        return _core.digest_checkpoint(weights, execution, cast)
    if is_module(weights):
        plan, tensors = plan_step(weights, first_plan(settings_for(cast)))
        weights, cast = whole_step(plan, tensors), plan.cast
    borrowed = Borrowed(weights, writable=False)
    return _core.digest(borrowed.tensors, execution, cast)
