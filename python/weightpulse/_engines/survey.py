"""Decides for each layer whether it has placements, is built aside, or can only be loaded."""

import contextlib
import enum
import gc
import math
import re
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from weightpulse._engines.layers import AsAtStart, Layer, NeedsOtherRanks
from weightpulse._engines.live import LiveModel
from weightpulse._tensors.borrowed import has_memory
from weightpulse._tensors.placements import Shape
from weightpulse._tracing.blueprint import view_like
from weightpulse._tracing.loading import Slot, Trace, view_key
from weightpulse._tracing.orders import Box, Order, find_orders
from weightpulse._tracing.parts import at, is_tensor
from weightpulse._tracing.state import storage_of, storages_of

_SETTINGS = (int, str, enum.Enum, torch.dtype, types.NoneType)
# Attributes that only say which layer it is.
_OF_ONE_LAYER = re.compile(r"prefix|name$|layer_(id|idx|index|num|number)$")
Orders = dict[tuple[int, Any], tuple[int, Order]]


@dataclass(frozen=True)
class LiveBox:
    """`view` holds the box from `offset` on, of the stream's tensor reshaped to `whole`."""

    name: str
    offset: Shape
    view: torch.Tensor
    whole: Shape = ()


@dataclass(frozen=True)
class _Habit:
    """What post-processing does to layers of one kind."""

    does_nothing: bool = False
    needs_other_ranks: bool = False
    hides_a_copy: bool = False
    orders: Orders | None = None


class _HidesACopy(Exception):
    pass


class _NoWork(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not func.is_view:
            raise InterruptedError
        return func(*args, **(kwargs or {}))


class Survey:
    def __init__(
        self, live: LiveModel, found: Trace, shapes: dict[str, Shape], dtype: torch.dtype | None
    ) -> None:
        self._live, self._found, self._shapes, self._dtype = live, found, shapes, dtype
        self._habits: dict[object, tuple[_Habit, Layer]] = {}
        self._habit_of: dict[Layer, _Habit] = {}

    def is_lost(self, layer: Layer) -> bool:
        """Whether something other than the layer's own post-processing has changed its form."""
        return not layer.steps and not all(
            has_memory(self._live.peek(slot))
            if slot in self._found.assigned
            else self._live.like(slot, at(*slot)) is not None
            for slot in layer.slots
        )

    def is_partly_loaded(self, layer: Layer) -> bool:
        """Whether a large tensor has elements that no loader writes, which a blueprint lacks."""
        return any(
            each.is_meta and sum(self._found.written[storage_of(each)].values()) < each.nbytes
            for each in self._inputs(layer)
        )

    def is_hidden(self, layer: Layer) -> bool:
        """Whether post-processing hands the weights to a library, whose copy cannot be reached."""
        if not layer.steps:
            return False
        held = max((each.nbytes for each in self._live.tensors(layer).values()), default=0)
        return held < self._least_copy(layer) or self._habit(layer).hides_a_copy

    def _least_copy(self, layer: Layer) -> float:
        """No packing makes a layer's largest tensor smaller than this many bytes."""
        return max((each.nbytes for each in self._inputs(layer)), default=0) / 16

    def _has_hidden_a_copy(
        self, layer: Layer, mode: AsAtStart, known: set[int], least: float
    ) -> bool:
        """Whether the opened layer has a handle of native memory, or a tensor out of our reach."""
        parts = [part for _, part in layer.parts()]
        if any(
            id(part) not in known
            and (hasattr(type(part), "__del__") or isinstance(part, torch.ScriptObject))
            for part in parts
        ):
            return True
        reached = known | storages_of(filter(has_memory, parts))

        def has_strays() -> bool:
            made = (each for reference in mode.made if (each := reference()) is not None)
            return any(s._cdata not in reached and s.nbytes() >= max(least, 1024) for s in made)

        if has_strays():
            gc.collect()
        return has_strays()

    def needs_a_pause(self, layer: Layer) -> bool:
        """Whether the layer can only be loaded on the engine's thread."""
        if not layer.steps:
            return False
        # An attention layer turns its scales into Python numbers.
        if all(math.prod(self._shapes[name]) == 1 for name in layer.names):
            return True
        return self.is_hidden(layer) or self._habit(layer).needs_other_ranks

    def boxes(self, layer: Layer) -> list[LiveBox]:
        """The layer's placements, or none if it must be built aside."""
        if not self._found.computed.isdisjoint(layer.names):
            return []
        habit = self._habit(layer) if layer.steps else _Habit(does_nothing=True)
        if habit.does_nothing:
            return self._where_loaded(layer)
        return self._where_moved(layer, habit.orders) if habit.orders else []

    def _traced(self, layer: Layer) -> Iterator[tuple[str, Shape, torch.Tensor]]:
        for name in layer.names:
            for offset, view in self._found.boxes.get(name, {}).values():
                yield name, offset, view

    def _where_loaded(self, layer: Layer) -> list[LiveBox]:
        places: dict[int, dict[object, tuple[torch.UntypedStorage, int]]] = {}
        for slot in layer.slots:
            built = at(*slot)
            live = self._live.like(slot, built)
            if live is None or live.stride() != built.stride():
                return []
            shift = (live.storage_offset() - built.storage_offset()) * live.element_size()
            known = places.setdefault(storage_of(built), {})
            known[storage_of(live), shift] = live.untyped_storage(), shift
        # Views of one buffer that have parted ways have no common place.
        if any(len(places.get(storage, ())) != 1 for storage in layer.loaded):
            return []
        self._live.watch(layer.slots)
        return [
            LiveBox(name, offset, view_like(view, *place))
            for name, offset, view in self._traced(layer)
            for place in places[storage_of(view)].values()
        ]

    def _where_moved(self, layer: Layer, orders: Orders) -> list[LiveBox]:
        inputs, modules = self._inputs(layer), list(layer.steps)
        slots = {(modules[number], path): found for (number, path), found in orders.items()}
        boxes: dict[object, LiveBox] = {}
        wholes: dict[str, Shape] = {}
        for slot, (number, order) in slots.items():
            live = self._live.peek(slot).data
            for name, offset, view in self._traced(layer):
                if storage_of(view) != storage_of(inputs[number]):
                    continue
                start = int(view.storage_offset())
                moved = order.follow(
                    Box(self._shapes[name], offset, view.shape, start, view.stride())
                )
                if not moved or view.element_size() != live.element_size():
                    return []
                for box in moved:
                    if wholes.setdefault(name, box.whole) != box.whole:
                        return []
                    start = int(live.storage_offset()) + box.start
                    there = live.view(view.dtype).as_strided(box.shape, box.strides, start)
                    boxes[name, box.offset, view_key(there)] = LiveBox(
                        name, box.offset, there, box.whole
                    )
        self._live.watch(slots)
        return list(boxes.values())

    @staticmethod
    def _inputs(layer: Layer) -> list[torch.Tensor]:
        """The largest tensor on each loaded storage, in the order of `layer.loaded`."""
        tensors = [each for slot in layer.slots if is_tensor(each := at(*slot))]
        largest = {storage_of(each): each for each in sorted(tensors, key=torch.numel)}
        return [largest[storage] for storage in layer.loaded if storage in largest]

    def _habit(self, layer: Layer) -> _Habit:
        if layer in self._habit_of:
            return self._habit_of[layer]
        live = self._live.tensors(layer)
        kind = (
            tuple((path, type(part)) for (_, path), part in layer.parts()),
            tuple((each.shape, each.dtype) for each in self._inputs(layer)),
            tuple(path for _, path in layer.slots),
            tuple(
                (name, value)
                for attributes in layer.attributes().values()
                for name, value in attributes.items()
                if isinstance(value, _SETTINGS) and not _OF_ONE_LAYER.search(name)
            ),
            tuple((path, t.shape, t.stride(), t.dtype) for (_, path), t in live.items()),
        )
        if kind not in self._habits:
            self._habits[kind] = self._try_out(layer, live), layer
        habit, tried = self._habits[kind]
        # A result that real weights leave all zeros must still be written.
        twins = dict(zip(tried.steps, layer.steps, strict=True))
        layer.results.update([(twins[m], path) for m, path in tried.results if m in twins])
        self._habit_of[layer] = habit
        return habit

    def _try_out(self, layer: Layer, live: dict[Slot, torch.Tensor]) -> _Habit:
        if self._does_nothing(layer, live):
            return _Habit(does_nothing=True)
        inputs, modules = self._inputs(layer), list(layer.steps)
        dtypes = [each.dtype for each in inputs]

        numbers: dict[Slot, float] = {}
        mode, least = AsAtStart(self._dtype), self._least_copy(layer)

        def process(fill: Callable[[int, torch.Tensor], object]) -> dict[Any, torch.Tensor]:
            mode.made.clear()
            with layer.opened() as memory:
                for number, storage in enumerate(layer.loaded):
                    fill(number, memory[storage].view(dtypes[number]))
                before = [part for _, part in layer.parts()]
                known = set(map(id, before)) | storages_of(memory.values())
                results = layer.process(memory, mode)
                if self._has_hidden_a_copy(layer, mode, known, least):
                    raise _HidesACopy
                numbers.update(layer.numbers())
            for slot, result in results.items():
                twin = self._live.like(slot, result)
                if twin is None or twin.stride() != result.stride():
                    raise LookupError(slot)
            return {(modules.index(module), path): t for (module, path), t in results.items()}

        # Wide integers may be indices, and a kernel must not get wrong ones.
        is_code = [each.dim() > 1 or each.is_floating_point() for each in inputs]
        can_be_marked = all(
            each.is_contiguous()
            and each.nbytes == each.untyped_storage().nbytes()
            and (each.is_floating_point() or each.element_size() == 1)
            for each in inputs
        )
        try:
            process(lambda number, flat: flat.view(torch.uint8).fill_(0x21 * is_code[number]))
            # Steps that look at values may take another branch for real weights.
            if not can_be_marked or mode.has_read_values:
                return _Habit()
            orders = find_orders(process, [each.shape for each in inputs])
        except _HidesACopy:
            return _Habit(hides_a_copy=True)
        except NeedsOtherRanks:
            return _Habit(needs_other_ranks=True)
        except Exception:
            # Post-processing may refuse made-up weights. With real ones, any error is reported.
            return _Habit()
        return _Habit(orders=None if numbers else orders)

    def _does_nothing(self, layer: Layer, live: dict[Slot, torch.Tensor]) -> bool:
        """Try the steps with no memory, which spares most layers of most models a real trial."""
        built = {slot: part for slot, part in layer.parts() if is_tensor(part)}
        own = {storage_of(live[slot]) for slot in built if slot in live}
        if any(storage_of(each) not in own for each in live.values()):
            return False
        if any(self._live.like(slot, at(*slot)) is None for slot in layer.slots):
            return False
        before = layer.blueprint.storages_in(built.values())
        # A step could write to small tensors through a pointer, which no mode sees.
        if not all(each.is_meta for each in self._inputs(layer)):
            return False
        with (
            contextlib.suppress(Exception),
            layer.blueprint.opened(((module, True) for module in layer.steps), ()),
        ):
            with _NoWork():  # type: ignore[no-untyped-call]
                for step in layer.steps.values():
                    step()
            # With real memory, a step may have taken another branch.
            parts = dict(layer.parts())
            return self._live.kinds(layer) <= {
                (slot, type(part)) for slot, part in parts.items()
            } and all(storage_of(part) in before for part in parts.values() if is_tensor(part))
        return False
