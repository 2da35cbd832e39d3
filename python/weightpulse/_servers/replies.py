"""Errors as they travel between a server's processes."""

from typing import Any

from weightpulse import _errors
from weightpulse._errors import Cancelled, Error

Reply = dict[str, Any]


def raise_any_error(reply: Reply) -> None:
    if "kind" in reply:
        raise getattr(_errors, reply["kind"])(reply["error"])


def error_reply(error: Exception) -> Reply:
    if isinstance(error, (AttributeError, ImportError)):
        return {"kind": "UnsupportedFormat", "error": f"this engine lacks a hook: {error}"}
    is_ours = isinstance(error, Error) and not isinstance(error, Cancelled)
    return {
        "kind": type(error).__name__ if is_ours else "IoError",
        "error": str(error) if isinstance(error, Error) else repr(error),
    }
