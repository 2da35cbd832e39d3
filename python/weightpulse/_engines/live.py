"""Where the results of a blueprint's layers lie in the serving model, and writing them there."""

import types
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from weightpulse._devices.bits import as_integers
from weightpulse._engines.layers import Layer
from weightpulse._errors import UnsupportedFormat
from weightpulse._tensors.borrowed import has_memory
from weightpulse._tracing.blueprint import Blueprint
from weightpulse._tracing.loading import Slot, view_key
from weightpulse._tracing.parts import Parts, at, is_tensor, spelt
from weightpulse._tracing.state import storage_of, storages_of


class LiveModel:
    def __init__(self, module: torch.nn.Module, blueprint: Blueprint) -> None:
        self.twins = blueprint.pair_with(module)
        self._parts = Parts(module, blueprint.packages)
        self._names = {each: name for name, each in blueprint.module.named_modules()}
        # The storage keeps the address valid for the core, even if the engine moves the tensor.
        self._watched: dict[Slot, tuple[int, torch.UntypedStorage]] = {}

    def name(self, slot: Slot) -> str:
        return f"{self._names[slot[0]]}.{spelt(slot[1])}".lstrip(".")

    def peek(self, slot: Slot) -> Any:
        return at(self.twins.get(slot[0]), slot[1])

    def like(self, slot: Slot, built: torch.Tensor | None) -> torch.Tensor | None:
        """The live tensor in that slot, if it has the shape and the dtype of `built`."""
        live = self.peek(slot)
        if built is None or not has_memory(live):
            return None
        return live.data if (live.shape, live.dtype) == (built.shape, built.dtype) else None

    def kinds(self, layer: Layer) -> set[tuple[Slot, type]]:
        """The types of the parts of the layer's post-processed modules."""
        return {
            ((module, path), type(part))
            for module in layer.steps
            for path, part in self._parts.under(self.twins.get(module, module), is_deep=True)
        }

    def tensors(self, layer: Layer) -> dict[Slot, torch.Tensor]:
        """The live tensors of the layer's post-processed modules."""
        return {
            (module, path): tensor.data
            for module in layer.steps
            if module in self.twins
            for path, tensor in self._parts.tensors(self.twins[module], is_deep=True).items()
            if has_memory(tensor)
        }

    def shared_with(self, other: torch.nn.Module) -> set[int]:
        """The blueprint's storages whose live parameters are those of `other`."""
        theirs = storages_of(other.parameters())
        return {
            storage_of(built)
            for module, twin in self.twins.items()
            for name, built in module.named_parameters(recurse=False)
            if has_memory(live := getattr(twin, name, built)) and storage_of(live) in theirs
        }

    def watch(self, slots: Iterable[Slot]) -> None:
        """Have `has_moved` look at these slots too."""
        for slot in slots:
            if slot not in self._watched:
                live = self.peek(slot)
                self._watched[slot] = live.data_ptr(), live.untyped_storage()

    def has_moved(self) -> bool:
        return any(
            not is_tensor(live := self.peek(slot)) or live.data_ptr() != address
            for slot, (address, _) in self._watched.items()
        )

    def pair(
        self, results: Mapping[Slot, torch.Tensor]
    ) -> dict[Slot, tuple[torch.Tensor, torch.Tensor]]:
        """Return each result and its live memory, as integers and in the order of memory."""
        pairs: dict[object, tuple[Slot, tuple[torch.Tensor, torch.Tensor]]] = {}
        for slot, built in results.items():
            if (live := self.like(slot, built)) is None:
                raise UnsupportedFormat(
                    f'the model\'s own code builds "{self.name(slot)}" in another form than the '
                    "model has it; restart the model from a synced folder"
                )
            pairs.setdefault(view_key(live), (slot, (_plain(built, live), _plain(live, live))))
        return dict(pairs.values())

    def check_numbers(self, numbers: Mapping[Slot, float]) -> None:
        """Raise if a layer has worked out a Python number, which no write of bytes would change."""
        for slot, number in numbers.items():
            if repr(live := self.peek(slot)) != repr(number):
                raise UnsupportedFormat(
                    f'the update would change "{self.name(slot)}", which is no tensor, from {live} '
                    f"to {number}; restart the model from a synced folder"
                )

    def overwrite(
        self, results: Mapping[Slot, torch.Tensor], numbers: Mapping[Slot, float]
    ) -> None:
        for built, live in self.pair(results).values():
            live.copy_(built)
        for (module, path), number in numbers.items():
            if isinstance(table := self.peek((module, path[:-1])), dict):
                table[path[-1]] = number

    def adopt(self, layer: Layer, before: Mapping[Slot, dict[str, Any]]) -> None:
        """Hand the live layer the objects that post-processing made, such as a library's handle.

        `before` has what `Layer.attributes` gave before the post-processing.
        """
        for slot, attributes in layer.attributes().items():
            if slot not in before or not isinstance(live := self.peek(slot), dict):
                continue
            for name, value in attributes.items():
                is_new = name not in before[slot] or value is not before[slot][name]
                if is_new and not is_tensor(value) and not isinstance(value, types.MethodType):
                    live[name] = value


def _plain(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """`tensor` with its axes in the order that `like` has in memory, and with none repeated."""
    once = tuple(slice(None if step else 1) for step in like.stride())
    axes = sorted(range(like.dim()), key=like.stride, reverse=True)
    return as_integers(tensor)[once].permute(axes)[None]
