"""Finds out where a model's loader puts each tensor, by running it on tensors with no elements.

The loader runs on a blueprint of the model, and no write reaches even that.
"""

import collections
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from weightpulse._tensors.placements import Shape
from weightpulse._tracing.blueprint import Blueprint
from weightpulse._tracing.parts import Backup, Path, numbers_in
from weightpulse._tracing.solver import boxes_of
from weightpulse._tracing.state import storage_of

Load = Callable[[Iterable[tuple[str, torch.Tensor]]], object]
Slot = tuple[torch.nn.Module, Path]
aten = torch.ops.aten


@dataclass
class Trace:
    """What the loader does with each name. The loader ignores a name that is in no field."""

    boxes: dict[str, dict[object, tuple[Shape, torch.Tensor]]] = field(default_factory=dict)
    computed: set[str] = field(default_factory=set)
    casts: dict[str, tuple[torch.dtype, torch.dtype]] = field(default_factory=dict)  # From, to.
    kept: set[str] = field(default_factory=set)  # Their loader needs more than a blueprint.
    failed: dict[str, Exception] = field(default_factory=dict)
    # For each storage of the model: the size of each written view, and the names that write to it.
    written: dict[int, dict[object, int]] = field(default_factory=dict)
    writers: dict[int, set[str]] = field(default_factory=dict)
    # The new tensors that the loader leaves in the model, and the names that they come from.
    assigned: dict[Slot, set[str]] = field(default_factory=dict)

    @property
    def untraced(self) -> set[str]:
        return self.failed.keys() | self.kept


def view_key(tensor: torch.Tensor) -> object:
    return storage_of(tensor), tensor.storage_offset(), tensor.shape, tensor.stride()


def _tensors(values: object) -> list[torch.Tensor]:
    return [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]


class _Tracer(TorchDispatchMode):
    def __init__(self, blueprint: Blueprint, meta_tensors: Mapping[str, torch.Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.trace = Trace()
        self.read: set[int] = set()
        self.sources = collections.defaultdict(
            set, {storage_of(t): {n} for n, t in meta_tensors.items()}
        )
        # The name of the tensor with real elements that is being loaded, if there is one.
        self.real: set[str] = set()
        self._live = blueprint.storages
        self._made: set[int] = set()
        # For each large storage of the blueprint, the names that are computed with it.
        self.mixed: dict[int, set[str]] = collections.defaultdict(set)
        # For each storage, what it is a contiguous copy of: a checkpoint's tensor, by name, or a
        # view.
        self._origins: dict[int, tuple[Shape, str | torch.Tensor]] = {
            storage_of(meta): (tuple(meta.shape), name) for name, meta in meta_tensors.items()
        }
        self._dtypes = {name: meta.dtype for name, meta in meta_tensors.items()}
        self._alive: list[object] = []

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        with self:
            result = func.decompose(*args, **kwargs)
        if result is not NotImplemented:
            return result
        if func is aten.lift_fresh.default:
            self._made.add(storage_of(args[0]))
        if func.is_view or func is aten._unsafe_view.default:
            return func(*args, **kwargs)
        given = (
            dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | kwargs
        )
        outputs = {
            each.name
            for each in func._schema.arguments
            if each.alias_info and each.alias_info.is_write
        }
        written = _tensors([given.get(name) for name in outputs])
        read = _tensors(given)
        if func.overloadpacket in (aten.copy_, aten.fill_, aten.zero_):
            read = read[1:]
        elif func.__name__.startswith("new_") or "_like." in func.__name__:
            read = []
        return self._handle(func, args, kwargs, read, written)

    def _handle(
        self, func: Any, args: Any, kwargs: Any, read: list[Any], written: list[Any]
    ) -> Any:
        """Sees each basic operation that does more than make a view."""
        names = {name for each in read + written for name in self._names(each)}
        names.update(n for each in read for n in self.trace.writers.get(storage_of(each), ()))
        live = [each for each in written if storage_of(each) in self._live]
        self.read.update(storage_of(each) for each in read)
        for each in (each for each in read if each.is_meta and storage_of(each) in self._live):
            self.mixed[storage_of(each)] |= names | self.real
        for each in live:
            self.trace.written.setdefault(storage_of(each), {})[view_key(each)] = each.nbytes
            self.trace.writers.setdefault(storage_of(each), set()).update(names, self.real)
        is_own = (each.is_meta or storage_of(each) in self._made for each in written)
        if not live and not all(is_own):
            self.trace.kept |= names | self.real
            return written[0] if func._schema.returns else None
        if not names and not live:
            result = func(*args, **kwargs)
            self._made.update(map(storage_of, _tensors(result)))
            return result
        if func is aten.copy_.default and live and names and self._place(args[1], args[0]):
            return args[0]
        if func is aten.copy_.default and live and names:
            self.trace.casts |= dict.fromkeys(names, (args[1].dtype, args[0].dtype))
        if written:
            self.trace.computed |= names
            for each in written:
                if storage_of(each) not in self._live:
                    self.sources[storage_of(each)] |= names
            return written[0] if func._schema.returns else None

        args, kwargs = tree_map_only(torch.Tensor, lambda each: each.to("meta"), (args, kwargs))
        result = func(*args, **(kwargs | ({"device": "meta"} if "device" in kwargs else {})))
        is_copy = func in (aten.clone.default, aten._to_copy.default)
        if is_copy and result.dtype == args[0].dtype and self._names(args[0]):
            if not result.is_contiguous():
                return aten.alias.default(args[0])
            self._origins[storage_of(result)] = tuple(result.shape), args[0]
        else:
            self.trace.computed |= names
        for each in _tensors(result):
            self.sources[storage_of(each)] |= names
        self._alive.append(result)
        return result

    def _names(self, tensor: torch.Tensor) -> set[str]:
        return self.sources.get(storage_of(tensor), set())

    def _place(self, source: torch.Tensor, target: torch.Tensor) -> bool:
        """Note the boxes of a plain copy. Return False for any other copy."""
        if storage_of(source) not in self._origins:
            return False
        if not target.numel():
            return True
        shape, origin = self._origins[storage_of(source)]
        dtype = self._dtypes[origin] if isinstance(origin, str) else origin.dtype
        boxes = boxes_of(source, shape, target) if source.dtype == target.dtype == dtype else None
        for offset, view in boxes or ():
            if isinstance(origin, str):
                self.trace.boxes.setdefault(origin, {})[offset, view_key(view)] = offset, view
                continue
            ranges = tuple(slice(a, a + n) for a, n in zip(offset, view.shape, strict=True))
            if not self._place(origin[ranges], view):
                return False
        return boxes is not None


def trace(blueprint: Blueprint, load: Load, meta_tensors: Mapping[str, torch.Tensor]) -> Trace:
    """Trace `load` on `meta_tensors`, which are in the order of a checkpoint."""
    module, tracer = blueprint.module, _Tracer(blueprint, meta_tensors)
    found = tracer.trace
    if not meta_tensors:
        return found

    def tensors_by_slot() -> dict[Slot, torch.Tensor]:
        return {
            (each, path): tensor.data
            for each in module.modules()
            for path, tensor in blueprint.parts.tensors(each).items()
        }

    built = tensors_by_slot()
    backup = Backup(part for _, part in blueprint.parts.under(module, is_deep=True))

    numbers = numbers_in(blueprint.parts.under(module, is_deep=True))

    def changed_numbers() -> set[Path]:
        now = numbers_in(blueprint.parts.under(module, is_deep=True))
        return {path for path, number in now.items() if number is not numbers.get(path)}

    def note_assigned_and_restore() -> None:
        for slot, tensor in tensors_by_slot().items():
            names = tracer.sources.get(storage_of(tensor), set()) | tracer.real
            if names and storage_of(tensor) not in blueprint.storages:
                found.assigned.setdefault(slot, set()).update(names)
                found.computed |= names
                if (old := built.get(slot)) is not None:
                    found.written.setdefault(storage_of(old), {})[view_key(old)] = old.nbytes
                    found.writers.setdefault(storage_of(old), set()).update(names)
        backup.restore()

    def run_loader(names: list[str]) -> tuple[list[str], Exception | None]:
        """Return the names that the loader took, which are at least one, and its error."""
        unread = iter(names)
        try:
            with torch.no_grad(), tracer:
                real = {n: torch.ones_like(meta_tensors[n], device="cpu") for n in tracer.real}
                load((name, real.get(name, meta_tensors[name])) for name in unread)
        except Exception as error:
            return names[: max(1, len(names) - len(list(unread)))], error
        return names, None

    remaining, doubtful = list(meta_tensors), []
    while remaining:
        consumed, error = run_loader(remaining)
        if error is None:
            break
        # The loader may read ahead, so either of the last two names may be at fault.
        doubtful += [name for name in consumed[-2:] if run_loader([name])[1]] or consumed[-1:]
        # A failure costs a few calls of the loader, so the same tensor of other layers is skipped.
        kinds = set(map(_without_numbers, doubtful))
        remaining = remaining[len(consumed) :]
        doubtful += [name for name in remaining if _without_numbers(name) in kinds]
        remaining = [name for name in remaining if _without_numbers(name) not in kinds]
    usual = changed_numbers()
    note_assigned_and_restore()
    # A loader that reads elements shows where it writes only when it is given some.
    for name in doubtful:
        tracer.real = {name}
        error, changed = run_loader([name])[1], changed_numbers()
        note_assigned_and_restore()
        if error:
            found.failed[name] = error
        elif changed - usual:
            found.kept.add(name)
        elif any(name in each for each in (*found.writers.values(), *found.assigned.values())):
            found.computed.add(name)
        else:
            found.kept.add(name)
    # A loader skips a name that it ties to another, so both of the stream's tensors get the same
    # placements, and must be equal.
    for name, parameter in module.named_parameters(remove_duplicate=False):
        writers = found.writers.get(storage_of(parameter), set())
        if name in meta_tensors and name not in found.boxes and len(writers) == 1:
            (other,) = writers
            if other in found.boxes and meta_tensors[other].shape == meta_tensors[name].shape:
                found.boxes[name] = found.boxes[other]
                writers.add(name)
    # A fused layer has one `weight_shape` for all its packed parts, so the last write wins.
    for writers in found.writers.values():
        if len(writers) > 1:
            found.computed.update(name for name in writers if name.endswith(".weight_shape"))
    # Whatever the loader works out from the model's memory must be worked out again.
    for storage in tracer.read:
        found.computed |= found.writers.get(storage, set())
    # A blueprint lacks the values of a large tensor that nothing loads.
    if constants := [s for s in tracer.mixed if not found.writers.get(s)]:
        found.kept |= set().union(*(tracer.mixed[each] for each in constants)) or found.computed
    # The loader computes with some tensors only to drop the result, as for another rank's experts.
    found.computed &= set().union(*found.writers.values(), *found.assigned.values())
    return found


def _without_numbers(name: str) -> str:
    return re.sub(r"\b\d+\b", "", name)
