"""Which stream a server follows, and who may say so."""

import json
import os
from pathlib import Path
from typing import Any

from weightpulse._errors import InvalidArgument, TrustError

VARIABLE = "WEIGHTPULSE_WORKER"
Settings = dict[str, Any]


def fixed_settings() -> Settings:
    """What the operator has fixed: a JSON object in the variable, or in the file that it names."""
    given = os.environ.get(VARIABLE, "{}").strip()
    if not given:
        raise InvalidArgument(f"{VARIABLE} is empty, as from an unset variable; {{}} fixes nothing")
    try:
        text = given.encode() if given[0] in "{[" else Path(given).expanduser().read_bytes()
        settings = json.loads(text, object_pairs_hook=_once_each)
    except (OSError, RecursionError, ValueError) as error:
        raise InvalidArgument(f"{VARIABLE} gives no JSON: {error}") from None
    if not isinstance(settings, dict) or (settings and not settings.get("url")):
        raise InvalidArgument(f'{VARIABLE} must give {{}}, or a JSON object with a "url"')
    return settings


def _once_each(pairs: list[tuple[str, Any]]) -> Settings:
    names = [name for name, _ in pairs]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(f'"{twice[0]}" stands twice')
    return dict(pairs)


def choose_settings(fixed: Settings, asked: Settings, has_digest: bool) -> Settings:
    """Return the operator's `fixed` settings if there are any, and else the request's.

    A request that names its digest may differ from the fixed settings, as by another URL for the
    same stream. A forger can match a digest, though, so a `trust` or `secret` that a request asks
    for is never dropped.
    """
    if not fixed:
        return asked
    for name, value in asked.items():
        if value is None or fixed.get(name) == value:
            continue
        if name in ("trust", "secret") and not fixed.get(name):
            raise TrustError(
                f'{VARIABLE} has fixed the settings with no "{name}", so the server cannot use '
                "the one that was asked for; add it there"
            )
        if not has_digest:
            raise TrustError(f'{VARIABLE} has fixed the settings, with another "{name}"')
    return fixed
