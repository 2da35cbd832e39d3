"""Finds the tensors that a module has right now, through any wrappers."""

import itertools
import operator
from collections.abc import Iterator
from typing import Any

import torch

from weightpulse._errors import InvalidArgument
from weightpulse._modules import zero
from weightpulse._tensors.borrowed import check_has_memory, is_distributed, tie_key
from weightpulse._tensors.places import places_of
from weightpulse._tracing.views import Tensors

_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_PARALLEL = {"DataParallel", "DistributedDataParallel", "DeepSpeedEngine"}


def _wrapped_name(module: torch.nn.Module) -> str | None:
    if any(kind.__name__ in _PARALLEL for kind in type(module).__mro__):
        return "module"
    return next((name for name in _WRAPPED if name in module._modules), None)


def unwrapped(module: Any) -> Any:
    while name := _wrapped_name(module):
        module = getattr(module, name)
    return module


def walk(module: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield every module that is no wrapper, after the prefix of its tensors' names."""
    module = unwrapped(module)
    yield prefix, module
    for name, child in module._modules.items():
        if child is not None:
            yield from walk(child, f"{prefix}{name}.")


def is_flattened(module: Any, *, across_ranks: bool = False) -> bool:
    """Whether FSDP1 holds the parameters, so that a state dict has only copies."""
    return any(
        type(each).__name__ == "FullyShardedDataParallel"
        and (
            not across_ranks or (each.world_size != 1 and each.sharding_strategy.name != "NO_SHARD")
        )
        for each in module.modules()
    )


def _clean_name(module: Any, name: str) -> str:
    parts = []
    for part in name.split("."):
        # Some wrappers remove their own attribute from the state dict's names.
        while module is not None and (inner := _wrapped_name(module)) and inner != part:
            module = getattr(module, inner)
        if module is None or _wrapped_name(module) != part:
            parts.append(part)
        module = module._modules.get(part) if module is not None else None
    return ".".join(parts)


def local_if_whole(tensor: Any) -> Any:
    """Return a DTensor's local tensor if that is the whole tensor, and else `tensor` itself."""
    if not is_distributed(tensor) or tensor.device_mesh.get_coordinate() is None:
        return tensor
    sizes = zip(tensor.placements, tensor.device_mesh.shape, strict=True)
    is_whole = all(placement.is_replicate() or size == 1 for placement, size in sizes)
    return tensor.detach().to_local() if is_whole else tensor


def _places(tensors: list[Any]) -> object:
    is_plain = [type(tensor) in (torch.Tensor, torch.nn.Parameter) for tensor in tensors]
    others = itertools.compress(tensors, map(operator.not_, is_plain))
    return (
        is_plain,
        places_of(list(itertools.compress(tensors, is_plain))),
        [id(tensor) if is_distributed(tensor) else tie_key(tensor) for tensor in others],
    )


class Live:
    """Looks up one module's tensors at each step, and keeps none of them alive.

    With `in_ranks`, the parameters of ZeRO-3 are replaced by stand-ins.
    """

    def __init__(self, *, in_ranks: bool = False) -> None:
        self._in_ranks = in_ranks
        self._raw: list[str] = []
        self._names: list[str] = []
        self._places: object = None

    def look(self, module: Any) -> tuple[Tensors, object]:
        """Return the tensors, and a key that stays equal while they keep their memory."""
        state = {
            name: tensor
            for name, tensor in module.state_dict(keep_vars=True).items()
            if isinstance(tensor, torch.Tensor)
        }
        if (raw := list(state)) != self._raw:
            self._raw, self._names = raw, [_clean_name(module, name) for name in raw]
        tensors = dict(zip(self._names, map(local_if_whole, state.values()), strict=True))
        if self._in_ranks:
            tensors = zero.with_stand_ins(tensors)
        places = (self._names, _places(list(tensors.values())))
        if places != self._places:
            _refuse_placeholders(module, tensors)
            self._places = places
        return tensors, places


def _refuse_placeholders(module: Any, tensors: Tensors) -> None:
    if not tensors:
        raise InvalidArgument(f"the state_dict of this {type(module).__name__} has no tensors")
    for name, tensor in tensors.items():
        try:
            if not (is_distributed(tensor) or zero.is_stand_in(tensor)):
                check_has_memory(tensor)
        except InvalidArgument as error:
            cause = str(error)
            if tensor.is_meta and any(hasattr(each, "_hf_hook") for each in module.modules()):
                cause = "is offloaded by accelerate, which leaves a placeholder on the meta device"
            raise InvalidArgument(f'tensor "{name}" {cause}') from None
