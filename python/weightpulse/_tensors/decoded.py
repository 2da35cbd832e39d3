"""Turns what the core decoded into torch or NumPy tensors, sharing its memory."""

import importlib
from typing import Any, Literal

from weightpulse import _core

Framework = Literal["torch", "numpy"]


def numpy_dtype(dtype: str) -> Any:
    """The dtype for a safetensors name. Values narrower than a byte stay packed in uint8."""
    if dtype.startswith(("F4", "F6")):
        dtype = "U8"
    if dtype.startswith(("BF", "F8")):
        importlib.import_module("ml_dtypes")  # It adds these to NumPy.
    return importlib.import_module("numpy").dtype(_core.framework_dtype(dtype))


def _flat(data: bytearray, dtype: str, framework: Framework) -> Any:
    library = importlib.import_module(framework)
    if framework == "numpy":
        return library.frombuffer(data, numpy_dtype(dtype))
    kind = getattr(library, _core.framework_dtype(dtype), library.uint8)
    return library.frombuffer(data, dtype=kind) if data else library.empty(0, dtype=kind)


def positions_and_values(changes: dict[str, Any], framework: Framework) -> tuple[Any, Any]:
    """Positions are None where the values are the whole tensor, which then has its shape."""
    values = _flat(changes["values"], changes["dtype"], framework)
    if "positions" in changes:
        return _flat(changes["positions"], "I64", framework), values
    shape = changes["shape"]
    if changes["dtype"].startswith(("F4", "F6")):
        bits = shape[-1] * int(changes["dtype"][1])
        shape = (-1,) if bits % 8 else (*shape[:-1], bits // 8)
    return None, values.reshape(shape)
