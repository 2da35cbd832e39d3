"""Groups a stream's tensors into the layers that a model's own code can build one at a time."""

import collections
import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from weightpulse._devices.bits import as_integers
from weightpulse._tensors.borrowed import has_memory
from weightpulse._tensors.order import natural_key
from weightpulse._tracing.blueprint import Blueprint
from weightpulse._tracing.loading import Slot, Trace
from weightpulse._tracing.parts import ATTRIBUTES, at, is_tensor, numbers_in
from weightpulse._tracing.state import storage_of

Step = Callable[[], object]
_UNFILLED = {torch.empty, torch.empty_like, torch.empty_strided, torch.Tensor.new_empty}
_OF_DEFAULT_DTYPE = {
    torch.empty,
    torch.empty_strided,
    torch.zeros,
    torch.ones,
    torch.full,
    torch.tensor,
}
_TO_PYTHON = {"__bool__", "__float__", "__int__", "allclose", "equal", "item", "tolist"}
_COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all")


class NeedsOtherRanks(Exception):
    """Post-processing joins a collective, which only the engine's own thread may do."""


class AsAtStart(TorchFunctionMode):
    """Runs an engine's code repeatably, and with the default dtype that it loads with.

    The real default dtype belongs to the process, in which another thread is serving.
    """

    def __init__(self, dtype: torch.dtype | None, is_paused: bool = False) -> None:
        super().__init__()
        self._dtype, self._is_paused = dtype, is_paused
        self.has_read_values = False
        self.made: list[weakref.ref[torch.UntypedStorage]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        self.has_read_values |= name in _TO_PYTHON
        if not self._is_paused and name.startswith(_COLLECTIVES):
            raise NeedsOtherRanks
        if self._dtype and func in _OF_DEFAULT_DTYPE and kwargs.get("dtype") is None:
            given = args[-1] if func in (torch.full, torch.tensor) and args else 0.0
            if isinstance(given[0] if isinstance(given, list) and given else given, float):
                kwargs = kwargs | {"dtype": self._dtype}
        result = func(*args, **kwargs)
        if func in _UNFILLED and not result.requires_grad:
            as_integers(result).zero_()
        if has_memory(result):
            self.made.append(weakref.ref(result.untyped_storage()))
        return result


@dataclass(eq=False)
class Layer:
    """Tensors of the stream, and all of a blueprint that is made from them.

    Attributes:
        loaded: The storages that the loader writes to.
        slots: Where the loader's results are.
        steps: The post-processing of each module that has one.
        results: Where post-processing has been seen to leave something that it computed.
        first_numbers: The Python numbers that the first post-processing left.
    """

    blueprint: Blueprint
    names: list[str] = field(default_factory=list)
    loaded: list[int] = field(default_factory=list)
    slots: list[Slot] = field(default_factory=list)
    steps: dict[torch.nn.Module, Step] = field(default_factory=dict)
    results: set[Slot] = field(default_factory=set)
    first_numbers: dict[Slot, float] = field(default_factory=dict)

    def parts(self) -> Iterator[tuple[Slot, Any]]:
        """All that post-processing may have made or changed."""
        for module in self.steps:
            for path, value in self.blueprint.parts.under(module, is_deep=True):
                yield (module, path), value

    @contextlib.contextmanager
    def opened(self) -> Iterator[dict[int, torch.Tensor]]:
        """Give the layer memory, and yield the bytes of each of its storages."""
        storages = self.blueprint.storages_in(value for _, value in self.parts())
        modules = {module: False for module, _ in self.slots} | dict.fromkeys(self.steps, True)
        with (
            torch.no_grad(),
            self.blueprint.opened(modules.items(), storages.union(self.loaded)) as memory,
        ):
            yield memory

    def process(self, memory: dict[int, torch.Tensor], mode: AsAtStart) -> dict[Slot, torch.Tensor]:
        """Post-process the opened layer, and return the tensors that depend on its weights.

        A kernel's workspace is left out, since the engine writes to it while it serves. So is any
        other tensor for as long as it has only been seen to be zeros, or as it was built.
        """
        loaded = {storage_of(memory[storage]) for storage in self.loaded}
        others = {storage_of(whole): storage for storage, whole in memory.items()}
        before = self._numbers()
        with mode:
            for step in self.steps.values():
                step()
        # The engine may change a flag or a count while it serves, so those count only if they vary.
        for slot, number in self._numbers().items():
            is_new_float = type(number) is float and number is not before.get(slot)
            if is_new_float or repr(self.first_numbers.setdefault(slot, number)) != repr(number):
                self.results.add(slot)

        def is_result(tensor: torch.Tensor) -> bool:
            if storage_of(tensor) in loaded:
                return True
            if (storage := others.get(storage_of(tensor))) is not None:
                return not torch.equal(memory[storage], self.blueprint.renewed(storage))
            return bool(as_integers(tensor.data).count_nonzero())

        own = {slot: at(*slot) for slot in self.slots if slot[0] not in self.steps}
        found = {
            slot: value
            for slot, value in (own | dict(self.parts())).items()
            if is_tensor(value) and value.numel() and not value.is_meta
        }
        self.results.update(slot for slot, t in found.items() if slot in self.slots or is_result(t))
        return {slot: tensor.data for slot, tensor in found.items() if slot in self.results}

    def attributes(self) -> dict[Slot, dict[str, Any]]:
        return {slot: dict(each) for slot, each in self.parts() if slot[1][-1:] == (ATTRIBUTES,)}

    def numbers(self) -> dict[Slot, float]:
        """The Python numbers that post-processing has worked out, such as a KV cache's scale."""
        return {slot: each for slot, each in self._numbers().items() if slot in self.results}

    def _numbers(self) -> dict[Slot, float]:
        return {
            (module, path): number
            for module in self.steps
            for path, number in numbers_in(self.blueprint.parts.under(module, is_deep=True)).items()
        }


def layers_of(
    blueprint: Blueprint, found: Trace, steps: Mapping[torch.nn.Module, Step]
) -> list[Layer]:
    """Tensors that share a storage, a computation or a step belong to one layer."""
    slots = collections.defaultdict(list)
    for module in blueprint.module.modules():
        for path, tensor in blueprint.parts.tensors(module).items():
            if storage_of(tensor) in found.written:
                slots[storage_of(tensor)].append((module, path))
    writers_of_steps = {}
    for module in steps:
        tensors = blueprint.parts.tensors(module, is_deep=True).values()
        storages = blueprint.storages_in(tensors)
        writers_of_steps[module] = {n for each in storages for n in found.writers.get(each, ())}

    links = [*found.writers.values(), *found.assigned.values(), *writers_of_steps.values()]
    groups = _connected(links)
    layers = [Layer(blueprint, sorted(names, key=natural_key)) for names in groups]
    layer_of = {name: layer for layer in layers for name in layer.names}
    for storage, names in found.writers.items():
        if names:
            layer_of[min(names)].loaded.append(storage)
            layer_of[min(names)].slots += slots[storage]
    for slot, names in found.assigned.items():
        if slot not in layer_of[min(names)].slots:
            layer_of[min(names)].slots.append(slot)
    for module, names in writers_of_steps.items():
        if names:
            layer_of[min(names)].steps[module] = steps[module]
    return sorted(layers, key=lambda layer: natural_key(layer.names[0]))


def _connected(links: Iterable[set[str]]) -> list[set[str]]:
    group_of: dict[str, set[str]] = {}
    for names in links:
        groups = {id(group_of[name]): group_of[name] for name in names if name in group_of}
        group_of |= dict.fromkeys(merged := names.union(*groups.values()), merged)
    return list({id(group): group for group in group_of.values()}.values())
