"""Walks a server through an update."""

import json
import os
from dataclasses import dataclass
from typing import Any

from weightpulse import _core
from weightpulse._api.engine import Proof
from weightpulse._api.patch import StrPath
from weightpulse._api.subscriber import Synced, synced_of
from weightpulse._errors import InvalidArgument, logger


@dataclass(frozen=True)
class ServerUpdate:
    """How a server reached a version.

    Attributes:
        pause: Seconds from the request to pause until the server had resumed.
        was_complete: The server loaded every tensor, and not only the changes.
        proof: The proof of the server's memory after the update.
    """

    info: Synced
    pause: float
    was_complete: bool
    proof: Proof


class Client:
    """Brings the vLLM or SGLang server at `address` to a version of `url`.

    Args:
        url: The stream, as the server's workers reach it. Paths in `options` are the workers' too.
        timeout: Seconds for the download, and for each request.
        api_key: Sent with each request as a bearer token.
        options: For each worker's PlacedSubscriber, such as `host_copy`, `trust` and `secret`.
    """

    def __init__(
        self,
        address: str,
        url: StrPath,
        *,
        timeout: float = 1800,
        api_key: str = "",
        **options: Any,
    ) -> None:
        if not isinstance(url, (str, os.PathLike)):
            raise InvalidArgument(f"the server needs the stream's URL, not a {type(url).__name__}")
        settings = _core.EngineClientOptions(
            settings=json.dumps({"url": url, **options}, default=os.fspath),
            api_key=api_key,
            timeout=timeout,
            warn=logger.warning,
        )
        self._native = _core.EngineClient(address, settings)

    def update(
        self,
        sequence: int | None = None,
        *,
        step: int | None = None,
        tag: str | None = None,
        complete: bool = False,
    ) -> ServerUpdate:
        """Download and prove; pause, clear the caches, write and resume; then prove again.

        Name the version by its `sequence`, `step` or `tag`. `complete` has the engine load every
        tensor. If the download fails, the server goes on with its last version. If writing fails,
        it is tried once more with every tensor. After that the server stays paused until a call
        succeeds.
        """
        version = _core.VersionSelector(tag=tag, step=step, sequence=sequence)
        done = self._native.update(version, bool(complete), b"")
        return ServerUpdate(
            synced_of(done["info"]), done["pause"], done["was_complete"], Proof(**done["proof"])
        )
