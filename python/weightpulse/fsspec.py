"""A store on any fsspec file system, such as Google Cloud Storage or Azure."""

import contextlib
from collections.abc import Iterable, Sequence
from itertools import chain, islice
from typing import Any

from fsspec.core import url_to_fs
from fsspec.spec import AbstractBufferedFile

from weightpulse._errors import InvalidArgument

__all__ = ["FsspecStore"]


def _abandon(file: Any) -> None:
    """Azure's files ignore `autocommit`: closing or collecting one commits what it has so far."""
    if isinstance(file, AbstractBufferedFile):
        file.closed = True
    else:
        file.close()
    file.discard()


class FsspecStore:
    """Pass `FsspecStore("gs://bucket/run")` in place of a URL. `options` go to fsspec.

    This class suits object stores, where a write appears whole. Not all enforce create-only writes,
    so run `weightpulse.doctor` on yours; if that fails, use `single_writer=True`.
    """

    def __init__(self, url: str, **options: Any) -> None:
        # A cached listing would hide new versions.
        self._fs, root = url_to_fs(url, **{"use_listings_cache": False, **options})
        if getattr(self._fs, "local_file", False):
            raise InvalidArgument(
                "fsspec writes local files in place; pass the path itself instead"
            )
        self._root = root.rstrip("/")
        self.name: str = self._fs.unstrip_protocol(self._root)

    def get(self, key: str, offset: int = 0, length: int | None = None) -> bytes | None:
        path = f"{self._root}/{key}"
        try:
            # Some file systems raise on an empty range, or on one past the end.
            if (length == 0 or offset) and (offset >= self._fs.size(path) or length == 0):
                return b""
            return bytes(
                self._fs.cat_file(
                    path, start=offset, end=None if length is None else offset + length
                )
            )
        except FileNotFoundError:
            return None

    def put(self, key: str, chunks: Iterable[bytes]) -> None:
        path, rest = f"{self._root}/{key}", iter(chunks)
        first = list(islice(rest, 2))
        if len(first) < 2:
            self._fs.pipe_file(path, b"".join(first))
            return
        before, written = self._size_of(path), 0
        file = self._fs.open(path, "wb", autocommit=False)
        try:
            for chunk in chain(first, rest):
                file.write(chunk)
                written += len(chunk)
        except BaseException:
            with contextlib.suppress(Exception):
                _abandon(file)
            # A file system that writes in place has left the start of the object.
            with contextlib.suppress(Exception):
                left = self._size_of(path)
                if left is not None and left != before and left <= written:
                    self.remove(key)
            raise
        try:
            file.close()
        except BaseException:
            file.discard()
            raise
        file.commit()

    def _size_of(self, path: str) -> int | None:
        try:
            return int(self._fs.size(path))
        except FileNotFoundError:
            return None

    def create(self, key: str, chunks: Iterable[bytes]) -> bool:
        try:
            self._fs.pipe_file(f"{self._root}/{key}", b"".join(chunks), mode="create")
        except FileExistsError:
            return False
        return True

    def remove(self, key: str) -> None:
        try:
            self._fs.rm_file(f"{self._root}/{key}")
        except FileNotFoundError:
            return

    def list(self, folder: str) -> Sequence[str]:
        try:
            entries = self._fs.ls(f"{self._root}/{folder}", detail=True)
        except FileNotFoundError:
            return []
        return sorted(
            f"{folder}/{entry['name'].rpartition('/')[2]}"
            for entry in entries
            if entry["type"] == "file"
        )
