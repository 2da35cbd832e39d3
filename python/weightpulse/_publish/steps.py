"""Hands each step to the core's publisher, from one rank or from many."""

import collections
import enum
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from weightpulse import _core
from weightpulse._publish.batches import Ranks, batches, merged, opened, refuse_partitioned
from weightpulse._publish.plan import Pairs, Plan, first_plan, plan_step
from weightpulse._tensors.borrowed import Borrowed, Model, Weights, where_it_lies
from weightpulse._tensors.settings import Settings


class _Mode(enum.IntEnum):
    """How a step reaches the core. All ranks use the highest mode that any of them needs."""

    UNMOVED = 0  # The tensors have not moved, so the last step's description is reused.
    AT_ONCE = 1
    STREAMING = 2


class _Described(NamedTuple):
    """The last step's tensors, as described to the core.

    A large MoE has 100,000 tensors, so they are described again only if their memory moves.
    """

    memory_key: object
    borrowed: Borrowed
    native: _core.Weights


class Steps:
    def __init__(self, native: _core.Publisher, settings: Settings, ranks: Ranks) -> None:
        self._native, self._ranks = native, ranks
        self._plan = first_plan(settings)
        self._description = self._plan.description
        self._described: _Described | None = None

    def publish(
        self,
        given: Model | Pairs,
        anchor: bool,
        label: Callable[[], tuple[int, _core.PublishOptions]],
    ) -> dict[str, Any]:
        """Publish one step.

        `label` returns the step's number and options. It is called inside `together`, so that an
        error on one rank is raised on all.
        """
        unread: Iterator[Any] = given if isinstance(given, Iterator) else iter(())

        def publish() -> dict[str, Any]:
            nonlocal unread
            step, options = label()
            plan, tensors = plan_step(given, self._plan, anchor=anchor)
            described, self._described = self._described, None
            if described and described.memory_key != plan.memory_key:
                described = None
            weights = None if described else self._open(plan, tensors)
            if isinstance(weights, Iterator):
                unread = weights
            needs = self._ranks.exchange(bytes([self._mode_for(plan, weights), plan.is_first]))
            mode, is_first = map(max, zip(*needs, strict=True))
            plan = replace(plan, is_first=bool(is_first))
            self._adopt(plan)
            if described and mode == _Mode.UNMOVED:
                self._described = described
                described.borrowed.join_streams()
                return self._native.publish(described.native, step, options)
            if weights is None:
                weights = self._open(plan, tensors)
            if mode == _Mode.STREAMING:
                return self._stream(plan, weights, unread, step, options)
            return self._publish_at_once(plan, weights, step, options)

        try:
            published = self._ranks.together(publish)
        except BaseException as error:
            # Other ranks may be waiting in the collectives that make the remaining tensors.
            if self._plan.settings.in_ranks or isinstance(error, Exception):
                collections.deque(unread, 0)
            raise
        self._plan = replace(self._plan, is_first=False)
        return published

    def _adopt(self, plan: Plan) -> None:
        self._plan = plan
        if (description := plan.description) != self._description:
            self._native.describe(description)
            self._description = description

    @staticmethod
    def _open(plan: Plan, tensors: Any) -> Weights | Iterator[Any]:
        settings = plan.settings
        is_converted = bool(settings.transform or settings.recipe or settings.in_ranks)
        return opened(plan, tensors, takes_strided=not is_converted)

    def _mode_for(self, plan: Plan, weights: Weights | Pairs | None) -> _Mode:
        if weights is None:
            return _Mode.UNMOVED
        if not isinstance(weights, Mapping) or self._ranks.has_boxes(weights):
            return _Mode.STREAMING
        is_copied = plan.settings.transform and not plan.settings.in_ranks
        return _Mode.STREAMING if is_copied else _Mode.AT_ONCE

    def _publish_at_once(
        self, plan: Plan, weights: Weights | Pairs, step: int, options: _core.PublishOptions
    ) -> dict[str, Any]:
        whole = merged(batches(plan, weights, self._ranks))
        if not plan.settings.recipe:
            whole = {name: where_it_lies(each) for name, each in whole.items()}
        borrowed = _borrow(plan, whole)
        native = _core.Weights(borrowed.tensors)
        if plan.memory_key is not None and borrowed.let_go():
            self._described = _Described(plan.memory_key, borrowed, native)
        return self._native.publish(native, step, options)

    def _stream(
        self,
        plan: Plan,
        weights: Weights | Pairs,
        unread: Iterator[Any],
        step: int,
        options: _core.PublishOptions,
    ) -> dict[str, Any]:
        def fill(intake: _core.Intake) -> None:
            for batch in batches(plan, weights, self._ranks, is_streaming=True):
                borrowed = _borrow(plan, batch)
                intake.add(borrowed.tensors)

        rest = unread if plan.settings.in_ranks else ()
        return self._native.publish_streaming(fill, rest, step, options)


def _borrow(plan: Plan, batch: Weights) -> Borrowed:
    borrowed = Borrowed(batch, writable=False)
    if plan.is_first:
        refuse_partitioned(batch)
    return borrowed
