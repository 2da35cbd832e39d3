"""Turns what the core decoded into torch or NumPy tensors, sharing its memory."""

import importlib
import math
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


def _packed_shape(info: dict[str, Any]) -> tuple[int, ...]:
    shape: tuple[int, ...] = info["shape"]
    if not info["dtype"].startswith(("F4", "F6")):
        return shape
    bits = int(info["dtype"][1])
    if shape[-1] * bits % 8:
        return (math.prod(shape) * bits // 8,)
    return (*shape[:-1], shape[-1] * bits // 8)


def torch_dtype_and_shape(info: dict[str, Any]) -> tuple[Any, tuple[int, ...]]:
    """The dtype and shape that `positions_and_values` gives a whole tensor in torch."""
    return _flat(bytearray(), info["dtype"], "torch").dtype, _packed_shape(info)


def positions_and_values(changes: dict[str, Any], framework: Framework) -> tuple[Any, Any]:
    """Positions are None where the values are the whole tensor, which then has its shape."""
    values = _flat(changes["values"], changes["dtype"], framework)
    if "positions" in changes:
        return _flat(changes["positions"], "I64", framework), values
    return None, values.reshape(_packed_shape(changes))
