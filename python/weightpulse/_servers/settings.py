"""The operator's settings of a server."""

import functools
import json
import os
from pathlib import Path
from typing import Any

from weightpulse import _core
from weightpulse._errors import InvalidArgument

VARIABLE = "WEIGHTPULSE_WORKER"


@functools.cache
def server_settings() -> dict[str, Any]:
    """The JSON object in the variable, or in the file that it names."""
    given = os.environ[VARIABLE].strip()
    if not given:
        raise InvalidArgument(f"{VARIABLE} is empty, as from an unset variable")
    try:
        text = os.fsencode(given) if given[0] in "{[" else Path(given).expanduser().read_bytes()
        decoded = text.decode(json.detect_encoding(text))
    except (OSError, ValueError) as error:
        raise InvalidArgument(f"{VARIABLE} gives no JSON: {error}") from None
    return dict(json.loads(_core.check_server_settings(decoded)))


def starts_with_a_target() -> bool:
    """Whether the server must prove a version before it takes a request."""
    settings = server_settings()
    return bool(settings.get("follow") or settings.keys() & {"sequence", "step", "tag"})
