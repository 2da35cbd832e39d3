"""Weight sync over a process group."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch.distributed as dist

from weightpulse import _core
from weightpulse._api.patch import Codec, cast_of, diff_options
from weightpulse._errors import InvalidArgument
from weightpulse._publish.batches import refuse_partitioned, whole_step
from weightpulse._publish.plan import Plan, first_plan, plan_step, settings_for
from weightpulse._subscribe.mirror import WeightsMirror
from weightpulse._tensors.borrowed import Borrowed, Model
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
        dtype: With `keep`, `codec` and `diff_on_device`, as for Publisher. Only the source rank's
            values are used.
    """

    def __init__(
        self,
        src: int = 0,
        group: dist.ProcessGroup | None = None,
        *,
        dtype: object = None,
        keep: str | Iterable[str] = (),
        codec: Codec = "relative",
        diff_on_device: bool = False,
        threads: int | None = None,
    ) -> None:
        self._group = Group(group)
        if self._group.size < 2 or not 0 <= src < self._group.size:
            raise InvalidArgument(
                f"cannot broadcast from rank {src} in a process group of {self._group.size}"
            )
        self._is_source = self._group.rank == src
        self._codec, self._dtype, self._threads = codec, dtype, threads
        self._keep = [keep] if isinstance(keep, str) else list(keep)
        self._plan: Plan | None = None
        transfer = functools.partial(self._group.transport.transfer, src)
        self._native = _core.Broadcaster(self._group.native, src, transfer, diff_on_device)

    def broadcast(self, weights: Model) -> Broadcast:
        """Every rank calls this: the source with its weights, the others with those to overwrite.

        `weights` is a module or a mapping. No rank writes until all have verified the result. An
        error on one rank is raised on all.
        """

        def send() -> dict[str, Any]:
            earlier = self._plan or first_plan(settings_for(cast_of(self._dtype, self._keep)))
            plan, tensors = plan_step(weights, earlier)
            step = whole_step(plan, tensors)
            borrowed = Borrowed(step, writable=False)
            if plan.is_first:
                refuse_partitioned(step)
            self._plan = replace(plan, is_first=False)
            options = diff_options(self._codec, plan.cast, self._threads)
            return self._native.send(borrowed.tensors, options, plan.description.views)

        def receive() -> dict[str, Any]:
            return self._native.receive(
                WeightsMirror(weights), _core.Execution(threads=self._threads)
            )

        return Broadcast(**self._group.together(send if self._is_source else receive))
