"""Carries a plan out: yields a step's tensors, a few at a time."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from weightpulse import _core
from weightpulse._errors import InvalidArgument
from weightpulse._publish.plan import Pairs, Plan
from weightpulse._tensors.borrowed import (
    ZERO3_ADVICE,
    Weights,
    check_mapping,
    is_distributed,
    tie_key,
    tied_groups,
    transformed,
)

Result = TypeVar("Result")


class Ranks:
    """The processes that publish together. This base class stands for a lone trainer."""

    group: _core.Group | None = None
    checks_replicas = False

    def together(self, work: Callable[[], Result]) -> Result:
        return work()

    def exchange(self, own: bytes) -> list[bytes]:
        return [own]

    def has_boxes(self, weights: Weights) -> bool:
        """Whether `reshard` may make many new tensors, which should not all exist at once."""
        return False

    def reshard(self, given: Iterable[Weights], plan: Plan, is_lasting: bool) -> Iterable[Weights]:
        """Leave each rank at most one run of elements of each tensor."""
        return given


_ALONE = Ranks()


def opened(plan: Plan, tensors: Any, *, takes_strided: bool = False) -> Weights | Iterator[Any]:
    """Return the step's tensors under their published names, as a mapping or as an iterator."""
    if plan.module:
        layout = plan.module.layout
        return (layout.strided(tensors) if takes_strided else None) or layout.weights(tensors)
    if hasattr(tensors, "state_dict") or not isinstance(tensors, Iterable):
        check_mapping(tensors)
    return tensors if isinstance(tensors, Mapping) else iter(tensors)


def batches(
    plan: Plan, weights: Weights | Pairs, ranks: Ranks = _ALONE, *, is_streaming: bool = False
) -> Iterator[Weights]:
    """Transform and reshard the result of `opened`. Tied tensors stay in one batch."""
    given: Iterable[Weights]
    if not isinstance(weights, Mapping):
        given = map(_alone, weights)
    elif is_streaming and not plan.settings.in_ranks:
        given = tied_groups(weights)
    else:
        given = [weights]
    is_lasting = isinstance(weights, Mapping)
    return iter(ranks.reshard((_converted(plan, each) for each in given), plan, is_lasting))


def whole_step(plan: Plan, tensors: Any) -> Weights:
    """Return all of a lone trainer's step at once."""
    weights = dict(opened(plan, tensors)) if plan.module else tensors
    check_mapping(weights)
    return merged(batches(plan, weights))


def merged(parts: Iterable[Weights]) -> Weights:
    return {name: tensor for part in parts for name, tensor in part.items()}


def refuse_partitioned(batch: Weights) -> None:
    """ZeRO-3 leaves empty tensors in a state dict, which would pass for weights."""
    for name, tensor in batch.items():
        is_weight = isinstance(name, str) and name.endswith("weight")
        if is_weight and tuple(getattr(tensor, "shape", ())) == (0,):
            raise InvalidArgument(f'tensor "{name}" is empty{ZERO3_ADVICE}')


def _alone(pair: Any) -> Weights:
    if not (isinstance(pair, (tuple, list)) and len(pair) == 2):
        raise InvalidArgument(
            f"weights must be pairs of name and tensor, but one is a {type(pair).__name__}"
        )
    return {pair[0]: pair[1]}


def _converted(plan: Plan, batch: Weights) -> Weights:
    batch = transformed(batch, plan.settings.transform)
    if plan.module and plan.settings.recipe:
        # A rollout checkpoint may have a tied tensor under both of its names.
        tied = plan.module.layout.tied.items()
        return {n: batch[first] for n, first in tied if n in plan.names and first in batch} | {
            **batch
        }
    if plan.module or not plan.names:
        return batch
    extra = {name for name in batch if name not in plan.names}
    if not extra:
        return batch
    # The stream began from a checkpoint, which has a tied tensor only once.
    sent = {_tie_key(tensor) for name, tensor in batch.items() if name not in extra}
    return {n: t for n, t in batch.items() if n not in extra or _tie_key(t) not in sent}


def _tie_key(tensor: Any) -> object:
    """Like `tie_key`, but for DTensors too.

    Empty shards of one shape all look tied, so only a rank with elements can tell.
    """
    if not is_distributed(tensor):
        return tie_key(tensor)
    local = tensor.to_local()
    return tensor.shape, tensor.placements, tie_key(local) if local.numel() else None
