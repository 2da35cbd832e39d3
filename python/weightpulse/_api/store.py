"""Stores: the built-in ones, and the protocol for writing your own."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from weightpulse import _core
from weightpulse._api.patch import StrPath
from weightpulse._errors import InvalidArgument, StoreError

_CHUNK_BYTES = 8 << 20


@runtime_checkable
class Store(Protocol):
    """Keys and bytes. Any object with these methods can stand in place of a URL.

    Several threads call at once. Readers must see an object whole or not at all.
    """

    def get(self, key: str, offset: int = 0, length: int | None = None) -> bytes | None:
        """Return up to `length` bytes from `offset`, or None if there is no such key."""

    def put(self, key: str, chunks: Iterable[bytes]) -> None:
        """Store the chunks, one after another, as one object."""

    def create(self, key: str, chunks: Iterable[bytes]) -> bool:
        """Like `put`, unless the key exists. Of racing calls, exactly one returns True."""

    def remove(self, key: str) -> None:
        """Delete the key if it exists."""

    def list(self, folder: str) -> Sequence[str]:
        """Return the sorted keys directly under `folder`, each starting with it."""


Location = StrPath | Store


class BuiltInStore:
    def __init__(self, native: _core.Store) -> None:
        self.native = native

    def get(self, key: str, offset: int = 0, length: int | None = None) -> bytes | None:
        return self.native.get(key, offset, length)

    def put(self, key: str, chunks: Iterable[bytes]) -> None:
        self.native.put(key, b"".join(chunks))

    def create(self, key: str, chunks: Iterable[bytes]) -> bool:
        return self.native.create(key, b"".join(chunks))

    def remove(self, key: str) -> None:
        self.native.remove(key)

    def list(self, folder: str) -> Sequence[str]:
        return self.native.list(folder)

    def __repr__(self) -> str:
        return f"<Store {self.native.name()}>"


def _keys_of(session: Any) -> tuple[str, str, str | None]:
    """Return the session's current keys, which it refreshes when they are about to expire."""
    try:
        found = session.get_credentials()
        keys = found and found.get_frozen_credentials()
    except Exception as error:
        raise StoreError(f"the AWS session could not get credentials: {error}") from error
    if not keys:
        raise StoreError("the AWS session has no credentials")
    return keys.access_key, keys.secret_key, keys.token


def open_store(
    url: StrPath,
    *,
    timeout: float = 120,
    token: str = "",
    ca_file: StrPath = "",
    credentials: Callable[[], tuple[str, str, str | None]] | Any | None = None,
) -> Store:
    """Open a path, file://, s3://, http(s):// or memory:// URL with settings of your own.

    Args:
        timeout: Seconds that a request may go without progress, retries included.
        token: The bearer token for an HTTP server; by default, WEIGHTPULSE_TOKEN.
        ca_file: Certificates to trust in place of the system's.
        credentials: For S3, a botocore or boto3 session, which brings roles, web identity and SSO.
            Or a function that returns an access key, secret key and session token, which is called
            before each request.
    """
    if hasattr(credentials, "get_credentials"):
        credentials = functools.partial(_keys_of, credentials)
    options = _core.StoreOptions(
        timeout=timeout, token=token, ca_file=ca_file, credentials=credentials
    )
    return BuiltInStore(_core.open_store(os.fspath(url), options))


def native_store(location: Location) -> _core.Store:
    store = open_store(location) if isinstance(location, (str, os.PathLike)) else location
    if isinstance(store, BuiltInStore):
        return store.native
    if not isinstance(store, Store):
        raise InvalidArgument(
            f"expected a URL, a path or a Store, but got a {type(store).__name__}"
        )
    return _core.wrap_store(store, str(getattr(store, "name", type(store).__name__)))


def chunks_of(blob: _core.Blob) -> Iterator[bytes]:
    """The core calls this to hand an object to a Python store without holding all of it."""
    size = blob.size()
    for offset in range(0, size, _CHUNK_BYTES):
        yield blob.read(offset, min(_CHUNK_BYTES, size - offset))


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    detail: str


def doctor(url: Location, *, read_only: bool = False) -> list[Check]:
    """Try what a publisher needs from a store, or with `read_only` what a worker does."""
    return [Check(**check) for check in _core.doctor(native_store(url), read_only)]
