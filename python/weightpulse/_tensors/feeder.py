"""Hands a step to the core a few tensors at a time."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from weightpulse import _core
from weightpulse._errors import InvalidArgument
from weightpulse._tensors.borrowed import (
    Borrowed,
    Model,
    Weights,
    check_mapping,
    tied_groups,
    where_it_lies,
)
from weightpulse._tensors.outlet import Outlet, Pairs
from weightpulse._tensors.places import places_of

# The step, whether it is an anchor, and its metadata.
Label = tuple[int, bool, str]


class Feeder:
    def __init__(self, native: _core.Publisher, outlet: Outlet) -> None:
        self._native, self._outlet = native, outlet
        self._described: tuple[object, Borrowed, _core.Weights] | None = None

    def publish(self, given: Model | Pairs, label: Label) -> dict[str, Any]:
        _, anchor, _ = label
        looked, token = self._outlet.look(given, anchor)
        if type(given) in (dict, OrderedDict) and not (anchor or self._outlet.transform):
            alive = list(looked.values())
            places = places_of(alive)
            token = places and (list(looked), places)
        # Thousands of experts are described only when their memory has moved.
        if self._described and token == self._described[0]:
            self._described[1].join_streams()
            return self._native.publish(self._described[2], *label)
        self._described = None
        weights = self._outlet.open(
            looked, takes_strided=not (self._outlet.transform or self._outlet.quantizer)
        )
        if not isinstance(weights, Mapping) or self._outlet.transform or self._outlet.quantizer:
            return self._publish_in_turn(weights, label)
        weights = {
            name: where_it_lies(each) for name, each in self._outlet.convert(weights).items()
        }
        borrowed = Borrowed(weights, writable=False)
        self._outlet.check()
        native = _core.Weights(borrowed.tensors)
        if token is not None and borrowed.let_go():
            self._described = token, borrowed, native
        return self._native.publish(native, *label)

    def _publish_in_turn(self, weights: Weights | Pairs, label: Label) -> dict[str, Any]:
        pairs = pairs_of(weights)
        batches = tied_groups(weights) if isinstance(weights, Mapping) else map(alone, pairs)
        try:
            return self._native.publish_in_turn(lambda intake: self._fill(intake, batches), *label)
        except Exception:
            # Other ranks may be waiting in the collectives that make the remaining tensors.
            for _ in pairs:
                pass
            raise

    def _fill(self, intake: _core.Intake, batches: Iterable[Weights]) -> None:
        def add(made: Iterable[Weights]) -> None:
            for batch in made:
                borrowed = Borrowed(batch, writable=False)
                intake.add(borrowed.tensors)

        for batch in batches:
            add(self._outlet.coded(self._outlet.convert(batch)))
        add(self._outlet.held_back())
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
