"""Serves or relays a stream from inside a Python program."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING

from weightpulse import _core
from weightpulse._api.patch import StrPath
from weightpulse._api.store import Location, native_store
from weightpulse._api.stream import refuse_empty
from weightpulse._errors import logger

if TYPE_CHECKING:
    from typing_extensions import Self


class Server:
    """Serves a stream over HTTP at `self.url` until closed, as `weightpulse serve` does.

    In front of a store that is not local, the server is a caching relay. Port 0 takes a free port.
    `keep_cache` leaves the cache in `cache_folder`, for the next relay of the same URL. With
    `reports=False`, workers' reports are refused. With a certificate chain in PEM, the server
    speaks TLS.
    A `host` beyond loopback needs a `token`. In its place, `public` lets anyone who reaches the
    port read the stream, and takes no reports.
    """

    def __init__(
        self,
        url: Location,
        *,
        host: str = "127.0.0.1",
        port: int = 0,
        token: str = "",
        connections: int = 1024,
        cache_folder: StrPath = "",
        cache_bytes: int = 32 << 30,
        keep_cache: bool = False,
        reports: bool = True,
        tls_certificate: StrPath | None = None,
        tls_key: StrPath | None = None,
        public: bool = False,
    ) -> None:
        refuse_empty({"tls_certificate": tls_certificate, "tls_key": tls_key})
        settings = _core.ServerOptions(
            host=host,
            port=port,
            token=token,
            connections=connections,
            cache_folder=cache_folder,
            cache_bytes=cache_bytes,
            keep_cache=keep_cache,
            reports=reports,
            tls_certificate=tls_certificate,
            tls_key=tls_key,
            public=public,
            warn=logger.warning,
        )
        native = _core.Server(native_store(url), settings)
        self.url: str = native.url()
        self._stop = weakref.finalize(self, native.close)

    def close(self) -> None:
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
