"""Weight sync over a process group."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
import torch.distributed as dist

from weightpulse._device import copy_to_host, within_reach
from weightpulse._errors import BaseMismatch, CorruptData, InvalidArgument, SchemaMismatch
from weightpulse._patch import (
    Codec,
    Patch,
    Update,
    anchor,
    apply,
    diff,
    diff_options,
    digest,
    prepare,
)
from weightpulse._tensors import Borrowed, Weights, check_mapping, has_memory
from weightpulse.torch._group import Group


@dataclass(frozen=True)
class Broadcast:
    """Every rank was sent a patch of `bytes`, and the `repaired` ones an anchor as well."""

    digest: str
    bytes: int
    repaired: list[int]


class Broadcaster:
    """Takes the place of a `dist.broadcast` of each tensor. The source holds one snapshot.

    Args:
        src: The trainer's rank within `group`.
        dtype: With `keep` and `codec`, as for Publisher. Only the source's count.
    """

    def __init__(
        self,
        src: int = 0,
        group: dist.ProcessGroup | None = None,
        *,
        dtype: object = None,
        keep: str | Iterable[str] = (),
        codec: Codec = "relative",
        threads: int | None = None,
    ) -> None:
        self._group = Group(group)
        if self._group.size < 2 or not 0 <= src < self._group.size:
            raise InvalidArgument(
                f"cannot broadcast from rank {src} in a process group of {self._group.size}"
            )
        self._source = src
        self._options = diff_options(codec, dtype, keep, threads)
        self._snapshot: dict[str, torch.Tensor] | None = None

    def broadcast(self, weights: Weights) -> Broadcast:
        """Every rank calls this: the source with its weights, the others with those to overwrite.

        No rank writes until all have verified the result. A fault on one is raised on all.
        """
        group, source, threads = self._group, self._source, self._options["threads"]
        is_source = group.rank == source
        others = [rank for rank in range(group.size) if rank != source]
        sent = group.together(lambda: bytes(self._advance(weights)) if is_source else b"")
        data = group.send(sent, source, others) or sent
        patch = group.together(lambda: Patch.from_bytes(data))
        update, is_lost = group.together(
            lambda: (None, False) if is_source else self._prepare(patch, weights)
        )
        lost = [rank for rank, flag in enumerate(group.all_gather(b"1" * is_lost)) if flag]
        if lost:
            whole = group.together(
                lambda: bytes(anchor(self._snapshot, threads)) if self._snapshot else b""
            )
            whole = group.send(whole, source, lost)
            update = group.together(
                lambda: prepare(Patch.from_bytes(whole), weights, threads) if is_lost else update
            )
        group.together(lambda: update.commit() if update else None)
        return Broadcast(patch.target, patch.size, lost)

    def _advance(self, weights: Weights) -> Patch:
        check_mapping(weights)
        options = self._options
        snapshot, self._snapshot = self._snapshot, None
        if snapshot:
            try:
                patch = self._diff(snapshot, within_reach(weights, options))
                apply(patch, snapshot, options["threads"])
            except SchemaMismatch:
                snapshot = None
        if not snapshot:
            # An empty patch, which ranks that loaded the same model pass without an anchor.
            Borrowed({name: t for name, t in weights.items() if not has_memory(t)}, writable=False)
            snapshot = copy_to_host(weights, options)
            patch = self._diff(snapshot, snapshot)
        self._snapshot = snapshot
        return patch

    def _diff(self, old: Weights, new: Weights) -> Patch:
        return diff(old, new, **self._options)

    def _prepare(self, patch: Patch, weights: Weights) -> tuple[Update | None, bool]:
        try:
            return prepare(patch, weights, self._options["threads"]), False
        except (BaseMismatch, CorruptData):
            return None, digest(weights, self._options["threads"]) != patch.target
