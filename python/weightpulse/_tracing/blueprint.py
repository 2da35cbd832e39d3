"""A second instance of a model, as it was before anything was loaded, and with almost no memory.

The model's own code can load and process single layers of it while the model goes on serving.
"""

import contextlib
import weakref
from collections.abc import Iterable, Iterator, KeysView
from dataclasses import dataclass

import torch

from weightpulse._devices.bits import as_integers
from weightpulse._tensors.borrowed import has_memory
from weightpulse._tracing.parts import Backup, Parts, is_tensor, rebind
from weightpulse._tracing.state import storage_of

# Smaller tensors keep their values, since loaders read such things as tables of experts.
_LARGE = 16 << 10
_RECORDED: weakref.WeakKeyDictionary[torch.nn.Module, "Blueprint"] = weakref.WeakKeyDictionary()


def bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def view_like(tensor: torch.Tensor, storage: torch.UntypedStorage, shift: int = 0) -> torch.Tensor:
    """The view of `storage` that `tensor` is of its own, moved by `shift` bytes."""
    offset = tensor.storage_offset() + shift // tensor.element_size()
    empty = torch.empty(0, dtype=tensor.dtype, device=storage.device)
    return empty.set_(storage, offset, tensor.shape, tensor.stride())


@dataclass(frozen=True)
class _Memory:
    """One storage of the blueprint."""

    device: torch.device
    # Bytes: on the meta device if they are many, or else on the host, where no sleep discards them.
    at_rest: torch.Tensor
    filler: torch.Tensor | None  # The element that many bytes were all set to, unless it is 0.

    @staticmethod
    def of(tensor: torch.Tensor) -> "_Memory":
        whole = bytes_of(tensor.untyped_storage())
        if not tensor.is_meta and len(whole) <= _LARGE:
            return _Memory(tensor.device, whole.to("cpu", copy=True), None)
        at_rest = torch.empty_like(whole, device="meta")
        if tensor.is_meta:
            return _Memory(torch.get_default_device(), at_rest, None)
        elements = as_integers(whole[: len(whole) // 16 * 16].view(tensor.dtype))
        sample = elements[:: max(1, len(elements) // 61)].cpu()
        is_filled = sample[0] != 0 and (sample == sample[0]).all()
        return _Memory(tensor.device, at_rest, sample[0].clone() if is_filled else None)

    def renewed(self) -> torch.Tensor:
        if not self.at_rest.is_meta:
            return self.at_rest.to(self.device, copy=True)
        whole = torch.zeros_like(self.at_rest, device=self.device)
        if self.filler is not None:
            whole[: len(whole) - len(whole) % self.filler.nbytes].view(self.filler.dtype).fill_(
                self.filler.item()
            )
        return whole


class Blueprint:
    """`module` is the second instance. See `Parts` for `packages`."""

    def __init__(self, live: torch.nn.Module, packages: Iterable[str] = ()) -> None:
        self.packages = tuple(packages)
        self._memories: dict[int, _Memory] = {}
        self._views: dict[int, list[torch.Tensor]] = {}
        copied: dict[int, _Memory] = {}

        def copy_tensor(tensor: torch.Tensor) -> torch.Tensor:
            if torch.nn.parameter.is_lazy(tensor):
                return tensor
            if tensor.numel() and not tensor.is_meta and not has_memory(tensor):
                return tensor
            if storage_of(tensor) not in copied:
                copied[storage_of(tensor)] = _Memory.of(tensor.data)
            memory = copied[storage_of(tensor)]
            copy = view_like(tensor, memory.at_rest.untyped_storage())
            copy.__class__ = type(tensor)
            self._memories[storage_of(copy)] = memory
            self._views.setdefault(storage_of(copy), []).append(copy)
            return copy

        copies = Parts(live, self.packages).copy(live, copy_tensor)
        self.module: torch.nn.Module = copies[id(live)]
        self.parts = Parts(self.module, self.packages)
        self._originals = {id(copies[id(each)]): weakref.ref(each) for each in live.modules()}

    @staticmethod
    def record(live: torch.nn.Module, packages: Iterable[str]) -> None:
        """An engine's plug-in calls this when the engine has built a model."""
        _RECORDED[live] = Blueprint(live, packages)

    @staticmethod
    def recorded(live: torch.nn.Module) -> "Blueprint | None":
        return _RECORDED.get(live)

    @property
    def storages(self) -> KeysView[int]:
        return self._memories.keys()

    def pair_with(self, live: torch.nn.Module) -> dict[torch.nn.Module, torch.nn.Module]:
        """Return the live module for each of the blueprint's, and tie what `live` has tied since.

        An engine may have wrapped a module, as for LoRA, or replaced it.
        """
        by_name = dict(live.named_modules(remove_duplicate=False))
        present = set(map(id, by_name.values()))
        pairs: dict[torch.nn.Module, torch.nn.Module] = {}
        tied: dict[object, torch.nn.Parameter] = {}
        for name, module in self.module.named_modules():
            twin = self._originals[id(module)]()
            if (twin := twin if id(twin) in present else by_name.get(name)) is None:
                continue
            pairs[module] = twin
            for key, own in module._parameters.items():
                theirs = twin._parameters.get(key)
                if own is not None and has_memory(theirs) and theirs is not None:
                    place = theirs.data_ptr(), theirs.shape, theirs.stride(), own.shape, own.dtype
                    module._parameters[key] = tied.setdefault(place, own)
        return pairs

    @contextlib.contextmanager
    def opened(
        self, modules: Iterable[tuple[torch.nn.Module, bool]], storages: Iterable[int]
    ) -> Iterator[dict[int, torch.Tensor]]:
        """Give `storages` memory, with the values that the model was built with.

        Yields the bytes of each. Afterwards the modules, each with a flag for `Parts.under`, are
        as they were.
        """
        storages = list(storages)
        parts = [each for module, deep in modules for _, each in self.parts.under(module, deep)]
        views = [view for storage in storages for view in self._views[storage]]
        backup = Backup([*parts, *views])
        try:
            yield self._materialised(storages)
        finally:
            backup.restore()

    def renewed(self, storage: int) -> torch.Tensor:
        """The bytes that a storage was built with."""
        return self._memories[storage].renewed()

    def storages_in(self, values: Iterable[object]) -> set[int]:
        tensors = (each for each in values if is_tensor(each))
        return {storage_of(each) for each in tensors} & self._memories.keys()  # type: ignore[arg-type]

    def _materialised(self, storages: list[int]) -> dict[int, torch.Tensor]:
        memory = {storage: self.renewed(storage) for storage in storages}
        for storage, whole in memory.items():
            for view in self._views[storage]:
                rebind(view, view_like(view, whole.untyped_storage()))
        return memory
