"""Finds out where a model's loader puts each tensor, by running it on tensors with no elements.

The model is serving meanwhile, so no write reaches its memory.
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
from weightpulse._tracing.solver import boxes_of
from weightpulse._tracing.state import AttributeBackup, storage_of, tensor_tables, tensors_in

Load = Callable[[Iterable[tuple[str, torch.Tensor]]], object]
aten = torch.ops.aten


@dataclass
class Trace:
    """What the loader does with each name. The loader ignores a name that is in no field."""

    boxes: dict[str, dict[object, tuple[Shape, torch.Tensor]]] = field(default_factory=dict)
    computed: set[str] = field(default_factory=set)
    casts: dict[str, tuple[torch.dtype, torch.dtype]] = field(default_factory=dict)  # From, to.
    kept: set[str] = field(default_factory=set)  # Held on to by the loader, or not tried.
    failed: dict[str, Exception] = field(default_factory=dict)
    # For each storage of the model: the size of each written view, and the names that write to it.
    written: dict[int, dict[object, int]] = field(default_factory=dict)
    writers: dict[int, set[str]] = field(default_factory=dict)

    @property
    def untraced(self) -> set[str]:
        return self.failed.keys() | self.kept


def view_key(tensor: torch.Tensor) -> object:
    return storage_of(tensor), tensor.storage_offset(), tensor.shape, tensor.stride()


def _tensors(values: object) -> list[torch.Tensor]:
    return [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]


class _Tracer(TorchDispatchMode):
    def __init__(self, module: torch.nn.Module, meta_tensors: Mapping[str, torch.Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.trace = Trace()
        self.read: set[int] = set()
        self.sources = collections.defaultdict(
            set, {storage_of(t): {n} for n, t in meta_tensors.items()}
        )
        self._live = {storage_of(each) for each in tensors_in(tensor_tables(module))}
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
        names = {name for each in read + written if each.is_meta for name in self._names(each)}
        live = [each for each in written if storage_of(each) in self._live]
        self.read.update(storage_of(each) for each in read)
        for each in live:
            self.trace.written.setdefault(storage_of(each), {})[view_key(each)] = each.nbytes
            self.trace.writers.setdefault(storage_of(each), set()).update(names)
        if not names and not live:
            return func(*args, **kwargs)
        if func is aten.copy_.default and live and names and self._place(args[1], args[0]):
            return args[0]
        if func is aten.copy_.default and live and names:
            self.trace.casts |= dict.fromkeys(names, (args[1].dtype, args[0].dtype))
        if written:
            self.trace.computed |= names
            for each in written:
                self.sources[storage_of(each)] |= names
            return written[0] if func._schema.returns else None

        args, kwargs = tree_map_only(torch.Tensor, lambda each: each.to("meta"), (args, kwargs))
        result = func(*args, **(kwargs | ({"device": "meta"} if "device" in kwargs else {})))
        is_copy = func in (aten.clone.default, aten._to_copy.default)
        if is_copy and result.dtype == args[0].dtype:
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
        if storage_of(source) not in self._origins or target.is_meta:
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


def trace(module: torch.nn.Module, load: Load, meta_tensors: Mapping[str, torch.Tensor]) -> Trace:
    """Trace `load` on `meta_tensors`, which are in the order of a checkpoint."""
    tracer = _Tracer(module, meta_tensors)
    found = tracer.trace

    def run_loader(names: list[str]) -> tuple[list[str], Exception | None]:
        """Return the names that the loader took, which are at least one, and its error."""
        unread = iter(names)
        try:
            with torch.no_grad(), tracer:
                load((name, meta_tensors[name]) for name in unread)
        except Exception as error:
            return names[: max(1, len(names) - len(list(unread)))], error
        return names, None

    backup = AttributeBackup(module)
    try:
        remaining = list(meta_tensors)
        while remaining:
            consumed, error = run_loader(remaining)
            if error is None:
                break
            # The loader may read ahead, so either of the last two names may be at fault.
            alone = {name: fault for name in consumed[-2:] if (fault := run_loader([name])[1])}
            found.failed |= alone or {consumed[-1]: error}
            # A failure costs a few calls of the loader, so the same tensor of other layers is
            # skipped.
            kinds = set(map(_without_numbers, found.failed))
            remaining = remaining[len(consumed) :]
            found.kept.update(name for name in remaining if _without_numbers(name) in kinds)
            remaining = [name for name in remaining if name not in found.kept]
    finally:
        for tensor in backup.restore():
            found.kept |= tracer.sources.get(storage_of(tensor), set())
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
    return found


def _without_numbers(name: str) -> str:
    return re.sub(r"\b\d+\b", "", name)
