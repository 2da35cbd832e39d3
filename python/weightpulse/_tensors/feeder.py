"""Hands a step to the core a few tensors at a time."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from weightpulse import _core
from weightpulse._errors import InvalidArgument
from weightpulse._tensors.borrowed import (
    Borrowed,
    Description,
    Model,
    Weights,
    check_mapping,
    has_memory,
    is_on_device,
    tied_groups,
)
from weightpulse._tensors.outlet import Outlet, Pairs


class Feeder:
    """While the core encodes one batch from a device, the next is already being copied."""

    def __init__(self, native: _core.Publisher, outlet: Outlet, diff_on_device: bool) -> None:
        self._native, self._outlet = native, outlet
        self._held: dict[str, Any] | None = {} if diff_on_device else None
        self._held_digest: str | None = None
        self._described: tuple[object, list[Description]] = (None, [])

    def publish(self, given: Model | Pairs, step: int, anchor: bool) -> dict[str, Any]:
        looked, token = self._outlet.look(given, anchor)
        # A module with thousands of experts is described only when its memory has moved.
        if token is not None and token == self._described[0]:
            return self._native.publish(self._described[1], step, anchor)
        weights = self._outlet.open(looked)
        if (
            not isinstance(weights, Mapping)
            or self._outlet.transform
            or any(map(self._goes_by_device, weights.values()))
        ):
            return self._publish_in_turn(weights, step, anchor)
        borrowed = Borrowed(self._outlet.convert(weights), writable=False)
        self._outlet.check()
        self._described = (
            (None, []) if borrowed.has_copies or token is None else (token, borrowed.tensors)
        )
        return self._native.publish(borrowed.tensors, step, anchor)

    def _publish_in_turn(self, weights: Weights | Pairs, step: int, anchor: bool) -> dict[str, Any]:
        pairs = pairs_of(weights)
        batches = tied_groups(weights) if isinstance(weights, Mapping) else map(alone, pairs)
        try:
            published = self._native.publish_in_turn(
                lambda intake: self._fill(intake, batches), step, anchor
            )
        except Exception:
            # Other ranks may be waiting in the collectives that make the remaining tensors.
            for _ in pairs:
                pass
            raise
        self._held_digest = published["digest"]
        return published

    def _goes_by_device(self, tensor: Any) -> bool:
        return is_on_device(tensor) or (self._held is not None and has_memory(tensor))

    def _fill(self, intake: _core.Intake, batches: Iterable[Weights]) -> None:
        compare = self._held_digest is not None and self._held_digest == intake.base()
        self._held_digest = None
        if self._held and not compare:
            self._held.clear()
        deliver = None
        for given in batches:
            batch = self._outlet.convert(given)
            far = {name: tensor for name, tensor in batch.items() if self._goes_by_device(tensor)}
            earlier, deliver = deliver, None
            if far:
                from weightpulse._devices.source import start

                deliver = start(far, self._outlet.cast, self._held, compare)
            if earlier:
                earlier(intake)
            if near := {name: tensor for name, tensor in batch.items() if name not in far}:
                borrowed = Borrowed(near, writable=False)
                intake.add(borrowed.tensors)
        if deliver:
            deliver(intake)
        self._outlet.check()


def pairs_of(weights: Weights | Pairs) -> Iterator[tuple[str, Any]]:
    """An iterator over weights that come in turn. It is empty for a mapping."""
    if hasattr(weights, "state_dict") or not isinstance(weights, Iterable):
        check_mapping(weights)
    return iter(() if isinstance(weights, Mapping) else weights)


def alone(pair: Any) -> Weights:
    if not (isinstance(pair, (tuple, list)) and len(pair) == 2):
        raise InvalidArgument(
            f"weights must be pairs of name and tensor, but one is a {type(pair).__name__}"
        )
    return {pair[0]: pair[1]}
