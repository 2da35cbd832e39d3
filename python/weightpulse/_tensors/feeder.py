"""Hands a step to the core a few tensors at a time."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from weightpulse import _core
from weightpulse._errors import InvalidArgument
from weightpulse._tensors.borrowed import (
    Borrowed,
    Transform,
    Weights,
    check_mapping,
    has_memory,
    is_on_device,
    tied_groups,
    transformed,
)

Pairs = Iterable[tuple[str, Any]]


class Feeder:
    """While the core encodes one batch from a device, the next is already being copied."""

    def __init__(self, cast: _core.Cast, transform: Transform | None, diff_on_device: bool) -> None:
        self._cast = cast
        self._transform = transform
        self._held: dict[str, Any] | None = {} if diff_on_device else None
        self._held_digest: str | None = None

    def is_needed(self, weights: Weights) -> bool:
        return self._transform is not None or any(map(self._goes_by_device, weights.values()))

    def publish(
        self, native: _core.Publisher, weights: Weights | Pairs, step: int, anchor: bool
    ) -> dict[str, Any]:
        pairs = pairs_of(weights)
        batches = tied_groups(weights) if isinstance(weights, Mapping) else map(alone, pairs)
        try:
            published = native.publish_in_turn(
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
            batch = transformed(given, self._transform)
            far = {name: tensor for name, tensor in batch.items() if self._goes_by_device(tensor)}
            earlier, deliver = deliver, None
            if far:
                from weightpulse._devices.source import start

                deliver = start(far, self._cast, self._held, compare)
            if earlier:
                earlier(intake)
            if near := {name: tensor for name, tensor in batch.items() if name not in far}:
                borrowed = Borrowed(near, writable=False)
                intake.add(borrowed.tensors)
        if deliver:
            deliver(intake)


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
