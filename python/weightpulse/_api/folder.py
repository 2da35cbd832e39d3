"""Keeps a Hugging Face folder in step with a stream."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from weightpulse import _core
from weightpulse._api.patch import StrPath
from weightpulse._api.store import Location, native_store
from weightpulse._api.stream import StreamOptions
from weightpulse._api.subscriber import Synced, subscriber_options, synced_of
from weightpulse._errors import Cancelled

if TYPE_CHECKING:
    from typing_extensions import Unpack


def sync(
    url: Location,
    folder: StrPath,
    *,
    step: int | None = None,
    sequence: int | None = None,
    tag: str | None = None,
    name: str | None = None,
    as_published: bool = False,
    in_place: bool = False,
    max_age: float | None = None,
    **options: Unpack[StreamOptions],
) -> Synced:
    """Bring a Hugging Face folder to the newest version, or to an earlier one.

    `step` names the newest version with that label, `sequence` one by its number, and `tag` one
    by its tag. With a `name`, the folder's version is reported, as a Subscriber's is.
    `as_published` gives back a published checkpoint's own shards and index, byte for byte.
    `in_place` writes only what changed, into the existing files, which nothing may be reading.
    For a stream of GGUF files, `folder` is the path of the first, which ends in ".gguf".
    Weights that are not from the stream are kept, in the subfolder "replaced-model".
    """
    subscriber = subscriber_options(max_age, options, name=name)
    settings = _core.FolderOptions(
        version=_core.VersionSelector(tag=tag, step=step, sequence=sequence),
        subscriber=subscriber,
        as_published=as_published,
        in_place=in_place,
    )
    return synced_of(_core.sync(native_store(url), folder, settings))


def follow(
    url: Location,
    folder: StrPath,
    *,
    tag: str | None = None,
    after_sync: Callable[[Synced], object] | None = None,
    command: str = "",
    post_url: str = "",
    post_body: str = "",
    post_key: str = "",
    before_command: str = "",
    name: str | None = None,
    probe: str = "",
    stop: threading.Event | None = None,
    as_published: bool = False,
    in_place: bool = False,
    max_age: float | None = None,
    **options: Unpack[StreamOptions],
) -> None:
    """Keep a folder current, through any transient error, until `stop` is set.

    With a `tag`, the folder follows that tag, backwards too.
    After each version it calls `after_sync`, runs `command` and posts to `post_url`, as
    `weightpulse sync --follow` does. `post_key` goes with the post as a bearer token. The folder
    stays locked until these hooks have ended. `before_command` runs before each version is written.
    With a `name`, each version is reported once its hooks have run. `probe` is a HOST:PORT at which
    to answer liveness probes.
    """

    def report(fields: dict[str, Any]) -> None:
        if after_sync:
            after_sync(synced_of(fields))

    settings = _core.FolderOptions(
        hooks=_core.Hooks(
            command=command,
            post_url=post_url,
            post_body=post_body,
            post_key=post_key,
            before_command=before_command,
        ),
        subscriber=subscriber_options(max_age, options, name=name, tag=tag),
        as_published=as_published,
        in_place=in_place,
    )
    with contextlib.suppress(Cancelled):
        _core.follow(
            native_store(url), folder, settings, report, (stop or threading.Event()).is_set, probe
        )
