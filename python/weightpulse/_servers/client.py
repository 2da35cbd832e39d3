"""Tells a server which version to hold."""

import json
import os
from dataclasses import dataclass
from typing import Any

from weightpulse import _core
from weightpulse._api.engine import Proof
from weightpulse._api.patch import StrPath
from weightpulse._api.subscriber import Synced, synced_of
from weightpulse._errors import InvalidArgument


@dataclass(frozen=True)
class ServerUpdate:
    """How a server reached a version.

    Attributes:
        pause: Seconds from the last step before the write until its requests could go on.
        was_complete: The server loaded every tensor, and not only the changes.
        proof: The proof of the server's memory after the update.
    """

    info: Synced
    pause: float
    was_complete: bool
    proof: Proof


class Client:
    """Tells the vLLM or SGLang server at `address` which version to hold.

    The server does all the work, so any number of clients may call at once, or die. A call that
    fails leaves the server's target as it was. If a later call replaces the target first, the
    earlier one raises Conflict.

    Args:
        url: The stream that the server is expected to read. A server with another one refuses.
        timeout: Seconds that a call waits. The server goes on towards its target afterwards.
        api_key: Sent with each request as a bearer token.
        options: Other settings that the server is expected to have, such as `trust`.
    """

    def __init__(
        self,
        address: str,
        url: StrPath | None = None,
        *,
        timeout: float = 1800,
        api_key: str = "",
        **options: Any,
    ) -> None:
        settings = _core.EngineClientOptions(
            settings=json.dumps(stated_settings(url, options)), api_key=api_key, timeout=timeout
        )
        self._native = _core.EngineClient(address, settings)

    def update(
        self,
        sequence: int | None = None,
        *,
        step: int | None = None,
        tag: str | None = None,
        complete: bool = False,
        digest: str = "",
    ) -> ServerUpdate:
        """Pin the server to a version, and wait until it has proved that version.

        Name the version by its `sequence`, `step` or `tag`. `complete` has the engine load every
        tensor. With a `digest`, other weights raise Conflict, and the server's URL may differ.
        """
        version = _core.VersionSelector(tag=tag, step=step, sequence=sequence)
        try:
            expected = bytes.fromhex(digest)
        except (TypeError, ValueError):
            raise InvalidArgument(f"{digest!r} is no digest") from None
        return _update_of(self._native.update(version, bool(complete), expected))

    def follow(self, *, tag: str | None = None) -> ServerUpdate:
        """Have the server follow `tag` or else the newest version, and wait until it is current."""
        return _update_of(self._native.follow(tag))

    def aim(
        self,
        sequence: int | None = None,
        *,
        step: int | None = None,
        tag: str | None = None,
        follow: bool = False,
    ) -> None:
        """Set the target as `update` or `follow` does, and return at once."""
        self._native.aim(_core.VersionSelector(tag=tag, step=step, sequence=sequence), bool(follow))


def stated_settings(url: StrPath | None, options: dict[str, Any]) -> Any:
    """The settings as JSON has them, with paths as text."""
    if not isinstance(url, (str, os.PathLike, type(None))):
        raise InvalidArgument(f"the server needs the stream's URL, not a {type(url).__name__}")
    return json.loads(json.dumps({"url": url, **options}, default=os.fspath))


def _update_of(done: dict[str, Any]) -> ServerUpdate:
    return ServerUpdate(
        synced_of(done["info"]), done["pause"], done["was_complete"], Proof(**done["proof"])
    )
