"""A rank's model as the core sees it: placements that are given, or traced from its loader."""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from weightpulse import _core
from weightpulse._devices.handles import Devices
from weightpulse._engines.fit import Fit, check_quantization
from weightpulse._engines.layers import AsAtStart, Layer, layers_of
from weightpulse._engines.live import LiveModel
from weightpulse._engines.survey import LiveBox, Survey
from weightpulse._errors import InvalidArgument, SchemaMismatch, UnsupportedFormat
from weightpulse._tensors.borrowed import Borrowed, check_has_memory, is_on_device
from weightpulse._tensors.decoded import positions_and_values, torch_dtype_and_shape
from weightpulse._tensors.order import natural_key
from weightpulse._tensors.placements import Placement, PlacementSpec
from weightpulse._tracing.blueprint import Blueprint
from weightpulse._tracing.loading import Slot, Trace, trace
from weightpulse._tracing.parts import Backup, Parts
from weightpulse._tracing.state import CapturedTensors

Listed = list[dict[str, Any]]
NamedTensors = Iterable[tuple[str, torch.Tensor]]


@dataclass
class Placements:
    boxes: list[PlacementSpec]
    unused: list[str]
    needs_proof: bool = False
    transformed: list[str] = field(default_factory=list)
    rearranged: list[str] = field(default_factory=list)
    frozen: list[str] = field(default_factory=list)
    layers: list[list[str]] = field(default_factory=list)
    was_updated: bool = False


@dataclass
class Shadow:
    built: Borrowed
    live: list[PlacementSpec]


class PlacedModel:
    """Has the methods of the core's PlacedModel."""

    def __init__(self, placements: Iterable[Placement], unused: Iterable[str] = ()) -> None:
        self._placements, self._unused = list(placements), list(unused)
        self._addresses: list[int] = []
        self.devices = Devices()

    def place(self, tensors: Listed, started_from: Listed) -> Placements:
        dtypes = {each["name"]: torch_dtype_and_shape(each)[0] for each in tensors}
        for each in self._placements:
            if not isinstance(each, Placement) or not isinstance(each.tensor, torch.Tensor):
                raise InvalidArgument(f"{each!r} is no Placement of a torch tensor")
            try:
                check_has_memory(each.tensor)
            except InvalidArgument as error:
                raise InvalidArgument(f'a placement of tensor "{each.name}" {error}') from None
            if dtypes.get(each.name, each.tensor.dtype) != each.tensor.dtype:
                raise SchemaMismatch(
                    f'tensor "{each.name}" is {dtypes[each.name]} in the stream, '
                    f"but its placement is {each.tensor.dtype}"
                )
            if min(each.offset or (), default=0) < 0:
                raise InvalidArgument(f'a placement of tensor "{each.name}" has a negative offset')
        self.devices = Devices()
        self._storages = [each.tensor.untyped_storage() for each in self._placements]
        self._addresses = self._look()
        boxes = [
            self._describe(
                LiveBox(each.name, tuple(each.offset or [0] * each.tensor.dim()), each.tensor)
            )
            for each in self._placements
        ]
        self.devices.join_streams()
        return Placements(boxes, self._unused)

    def has_moved(self) -> bool:
        return self._look() != self._addresses

    def refresh(self) -> None:
        self.devices.join_streams()

    def _describe(self, box: LiveBox) -> PlacementSpec:
        view = box.view
        address, device = (
            self.devices.reach(view) if is_on_device(view) else (view.data_ptr(), None)
        )
        return PlacementSpec(
            box.name, box.offset, view.shape, address, view.stride(), device, box.whole
        )

    def _look(self) -> list[int]:
        return [each.tensor.data_ptr() for each in self._placements]


class TracedModel(PlacedModel):
    """A module with a `load_weights` method. An engine's adapter says how that engine loads.

    Methods that take a `module` get the model or its blueprint.
    """

    # The engine moves its weights between devices, so only `load_all` can write them.
    is_offloaded = False
    # The `quant_method` in the model's config, if it has one.
    stored_as: str | None = None
    # The default dtype while the engine loads, unless it is the process's.
    dtype: torch.dtype | None = None
    # What the stream has in front of the names that the model's loader knows.
    prefix = ""
    # For a draft model, the model whose layers it may share. That model writes those layers.
    target: "TracedModel | None" = None

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__(())
        self.module = module
        self.has_graphs = any(each.is_cuda for each in module.parameters())
        # The blueprint's storages that hold tensors of the first checkpoint which the stream lacks.
        self.omitted: set[int] = set()
        self._was_updated = False

    def blueprint(self) -> Blueprint | None:
        """The model as the engine built it. A plain module has none, and is copied as it is now."""
        return None

    def load_some(self, module: torch.nn.Module, tensors: NamedTensors) -> None:
        module.load_weights(tensors)  # type: ignore[operator]

    def load_all(self, tensors: NamedTensors) -> None:
        """The engine's own reload, for a model that cannot be updated by layer."""
        self.load_some(self.module, tensors)

    def check_reload(self, fit: Fit, twins: dict[torch.nn.Module, torch.nn.Module]) -> None:
        """Raise if `load_all` would fail or go wrong. `twins` maps the blueprint to the model."""

    def recover(self) -> None:
        """Undo whatever else a failed `load_all` has left behind."""

    def post_processors(self, module: torch.nn.Module) -> Iterable[tuple[Any, Any]]:
        """Each layer that the engine works on after a load, and the `quant_method` that does."""
        return ()

    def post_process(self, layer: Any, method: Any) -> None:
        method.process_weights_after_loading(layer)

    def sealed_layers(self) -> Iterable[torch.nn.Module]:
        """The model's layers that derive something in their loader, out of the trace's sight."""
        return ()

    def finish(self) -> None:
        """Run the hooks that end every update."""

    def place(self, tensors: Listed, started_from: Listed) -> Placements:
        meta_tensors, recorded = _meta_tensors_of(tensors), self.blueprint()
        self._is_plain, blueprint = recorded is None, recorded or Blueprint(self.module)
        self._live = LiveModel(self.module, blueprint)
        self._captured = CapturedTensors(self.module) if self.has_graphs else None
        steps = {
            layer: functools.partial(self.post_process, layer, method)
            for layer, method in self.post_processors(blueprint.module)
        }
        fit = self._fit(blueprint, meta_tensors, _meta_tensors_of(started_from))
        self._layers = [
            layer
            for layer in layers_of(blueprint, fit.found, steps)
            if not (layer.loaded and fit.shared.issuperset(layer.loaded))
        ]
        if self.target and not self._layers and not fit.found.untraced:
            return Placements([], [*meta_tensors])
        fit.check(steps)
        self.omitted = fit.omitted()
        self.devices = self.target.devices if self.target else Devices()
        self._survey = Survey(self._live, fit.found, dict(fit.stream), self.dtype)
        used = fit.found.untraced.union(*(layer.names for layer in self._layers))
        placed = Placements([], [*meta_tensors.keys() - used], True, frozen=fit.frozen())
        placed.was_updated = self._was_updated
        self._is_by_layer = not (
            self.is_offloaded
            or fit.found.untraced
            or self._writes_to_sealed(blueprint, fit.found)
            or any(map(self._survey.is_lost, self._layers))
        )
        paused = [
            each for each in self._layers if self._is_by_layer and self._survey.needs_a_pause(each)
        ]
        boxes = {
            layer: [] if layer in paused else self._survey.boxes(layer)
            for layer in self._layers
            if self._is_by_layer
        }
        is_buildable = not self._is_plain or self._can_be_built(boxes, meta_tensors)
        if not self._is_by_layer or not (is_buildable or all(boxes.values())):
            self._is_by_layer = False
            if self.target:
                raise UnsupportedFormat(
                    "the draft model cannot be updated by layer; publish without its tensors"
                )
            fit.check(blueprint.module.modules())  # A reload may clear what a layer is not given.
            self.check_reload(fit, self._live.twins)
            placed.rearranged = [*used]
            return placed
        self._hidden = set(filter(self._survey.is_hidden, paused))
        placed.boxes = [self._describe(box) for each in boxes.values() for box in each]
        placed.layers = [layer.names for layer in self._layers if is_buildable]
        for layer in paused:
            if self.has_graphs and layer in self._hidden:
                raise UnsupportedFormat(
                    f'the engine keeps tensor "{layer.names[0]}" in memory that cannot be written, '
                    "and that captured graphs read; start the engine without them"
                )
            placed.transformed += layer.names
        self.devices.join_streams()
        return placed

    def has_moved(self) -> bool:
        return self._live.has_moved()

    def build(self, number: int, whole: _core.WholeTensors) -> Shadow:
        layer = self._layers[number]
        with layer.opened() as memory:
            results = self._made(layer, memory, read_tensors(layer.names, whole), is_paused=False)
            self._live.check_numbers(layer.numbers())
        pairs = self._live.pair(results)
        self._live.watch(results)
        built, boxes = {}, []
        for slot, (tensor, live) in pairs.items():
            built[name := self._live.name(slot)] = tensor
            boxes.append(self._describe(LiveBox(name, (0,) * live.dim(), live)))
        self.devices.join_streams()
        return Shadow(Borrowed(built, writable=False), boxes)

    def load(self, names: list[str], whole: _core.WholeTensors, is_complete: bool) -> None:
        self.write(names, whole)
        if is_complete and self._is_by_layer:
            self.refresh()
        self.devices.join_streams()

    @torch.no_grad()
    def write(self, names: list[str], whole: _core.WholeTensors) -> None:
        """Write whole layers, while the model is not in use."""
        self._was_updated = True
        if self._is_plain or not self._is_by_layer:
            self._reload(read_tensors(names, whole))
            return
        wanted = set(names)
        for layer in (each for each in self._layers if each.names[0] in wanted):
            with layer.opened() as memory:
                before = layer.attributes()
                results = self._made(
                    layer, memory, read_tensors(layer.names, whole), is_paused=True
                )
                if layer in self._hidden:
                    self._live.adopt(layer, before)
                self._live.overwrite(results, layer.numbers())

    @torch.no_grad()
    def refresh(self) -> None:
        self._was_updated = True
        with self._at_the_same_addresses():
            self.finish()
        super().refresh()

    def _can_be_built(
        self, boxes: dict[Layer, list[LiveBox]], meta_tensors: dict[str, torch.Tensor]
    ) -> bool:
        """Whether a plain module's loader takes one layer alone, and makes all of it."""
        unplaced = [layer for layer, own in boxes.items() if not own]
        if any(map(self._survey.is_partly_loaded, unplaced)):
            return False
        by_size = sorted(
            unplaced or boxes, key=lambda x: sum(meta_tensors[n].nbytes for n in x.names)
        )
        try:
            for layer in by_size[:1]:
                with layer.opened(), AsAtStart(self.dtype):
                    ones = (
                        (n, torch.ones_like(meta_tensors[n], device="cpu")) for n in layer.names
                    )
                    self._load_into(layer.blueprint, ones)
        except Exception:
            return False
        return True

    def _fit(
        self, blueprint: Blueprint, stream: dict[str, torch.Tensor], first: dict[str, torch.Tensor]
    ) -> Fit:
        def load(tensors: NamedTensors) -> None:
            with AsAtStart(self.dtype):
                self._load_into(blueprint, tensors)

        found = trace(blueprint, load, stream)
        check_quantization(
            found,
            {name: meta.dtype for name, meta in stream.items()},
            {name: meta.dtype for name, meta in first.items()},
            needs_codes=self.stored_as in ("fp8", "compressed-tensors"),
        )
        return Fit(
            blueprint.module,
            {name: tuple(meta.shape) for name, meta in stream.items()},
            {name: tuple(meta.shape) for name, meta in first.items()},
            found,
            trace(
                blueprint, load, {name: meta for name, meta in first.items() if name not in stream}
            ),
            self._live.shared_with(self.target.module) if self.target else set(),
        )

    def _made(
        self, layer: Layer, memory: dict[int, torch.Tensor], tensors: NamedTensors, is_paused: bool
    ) -> dict[Slot, torch.Tensor]:
        """Load and post-process an opened layer."""
        with (mode := AsAtStart(self.dtype, is_paused)):
            self._load_into(layer.blueprint, tensors)
        return layer.process(memory, mode)

    def _load_into(self, blueprint: Blueprint, tensors: NamedTensors) -> None:
        self.load_some(blueprint.module, ((n.removeprefix(self.prefix), t) for n, t in tensors))

    def _reload(self, tensors: NamedTensors) -> None:
        parts = Parts(self.module, ["torch.nn"]).under(self.module, is_deep=True)
        backup = Backup(part for _, part in parts)
        with self._at_the_same_addresses():
            try:
                self.load_all(tensors)
            except BaseException:
                # Captured graphs hold the old parameters' addresses.
                backup.restore()
                self.recover()
                raise

    def _at_the_same_addresses(self) -> contextlib.AbstractContextManager[None]:
        return self._captured.kept() if self._captured else contextlib.nullcontext()

    def _writes_to_sealed(self, blueprint: Blueprint, found: Trace) -> bool:
        sealed = set(self.sealed_layers())
        return any(
            not blueprint.storages_in(module.parameters()).isdisjoint(found.written)
            for module, twin in self._live.twins.items()
            if twin in sealed
        )


def recorded_blueprint(module: torch.nn.Module) -> Blueprint:
    if (recorded := Blueprint.recorded(module)) is None:
        raise InvalidArgument(
            "the engine built its model without weightpulse's plug-in; if VLLM_PLUGINS or "
            "SGLANG_PLUGINS is set, add weightpulse to it"
        )
    return recorded


def read_tensors(names: list[str], whole: _core.WholeTensors) -> Iterator[tuple[str, torch.Tensor]]:
    for name in names:
        yield name, positions_and_values(whole.read(name), "torch")[1]


def _meta_tensors_of(tensors: Listed) -> dict[str, torch.Tensor]:
    """Meta tensors, in the order of a checkpoint."""
    kinds = {each["name"]: torch_dtype_and_shape(each) for each in tensors}
    return {
        name: torch.empty(kinds[name][1], dtype=kinds[name][0], device="meta")
        for name in sorted(kinds, key=natural_key)
    }
