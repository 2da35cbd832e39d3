"""A rank's model as the core sees it: placements that are given, or traced from its loader."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from weightpulse import _core
from weightpulse._devices.handles import Devices
from weightpulse._engines.fit import Fit, check_quantization
from weightpulse._errors import InvalidArgument, SchemaMismatch
from weightpulse._tensors.borrowed import check_has_memory, is_on_device
from weightpulse._tensors.decoded import positions_and_values, torch_dtype_and_shape
from weightpulse._tensors.order import natural_key
from weightpulse._tensors.placements import Placement, PlacementSpec
from weightpulse._tracing.loading import Trace, trace
from weightpulse._tracing.state import AttributeBackup, CapturedTensors, storages_under

Listed = list[dict[str, Any]]
NamedTensors = Iterable[tuple[str, torch.Tensor]]


@dataclass
class _Placements:
    boxes: list[PlacementSpec]
    unused: list[str]
    needs_proof: bool = False
    transformed: list[str] = field(default_factory=list)
    rearranged: list[str] = field(default_factory=list)
    frozen: list[str] = field(default_factory=list)


class PlacedModel:
    """Has the methods of the core's PlacedModel."""

    def __init__(self, placements: Iterable[Placement], unused: Iterable[str] = ()) -> None:
        self._placements, self._unused = list(placements), list(unused)
        self._addresses: list[int] = []
        self.devices = Devices()

    def place(self, tensors: Listed, started_from: Listed) -> _Placements:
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
        boxes = list(map(self._describe, self._placements))
        self.devices.join_streams()
        return _Placements(boxes, self._unused)

    def has_moved(self) -> bool:
        return self._look() != self._addresses

    def refresh(self) -> None:
        self.devices.join_streams()

    def _describe(self, box: Placement) -> PlacementSpec:
        view = box.tensor
        address, device = (
            self.devices.reach(view) if is_on_device(view) else (view.data_ptr(), None)
        )
        offset = [0] * view.dim() if box.offset is None else list(box.offset)
        return PlacementSpec(box.name, offset, view.shape, address, view.stride(), device)

    def _look(self) -> list[int]:
        return [each.tensor.data_ptr() for each in self._placements]


class TracedModel(PlacedModel):
    """A module with a `load_weights` method. An engine's adapter says how that engine loads."""

    # The engine moves its weights between devices, so no tensor has a placement.
    is_offloaded = False
    # See `Fit.check`.
    is_converted = False
    # The `quant_method` in the model's config, if it has one.
    stored_as: str | None = None

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__(())
        self.module = module
        self._tables: list[dict[str, Any]] = []
        self.has_graphs = any(each.is_cuda for each in module.parameters())
        # The storages of the first checkpoint's tensors that the stream lacks.
        self.omitted: set[int] = set()

    def load_some(self, tensors: NamedTensors) -> None:
        self.module.load_weights(tensors)  # type: ignore[operator]

    def load_all(self, tensors: NamedTensors) -> None:
        self.load_some(tensors)

    def recover(self) -> None:
        """Undo whatever else a failed `load_all` has left behind."""

    def post_processors(self) -> Iterable[tuple[Any, Any]]:
        """Each layer that the engine works on after a load, and the `quant_method` that does."""
        return ()

    def whole_layers(self) -> Iterable[torch.nn.Module]:
        """The layers that must get all of their tensors or none."""
        return [layer for layer, _ in self.post_processors()]

    def sealed_layers(self) -> Iterable[torch.nn.Module]:
        """The layers that derive something in their loader, out of the trace's sight."""
        return ()

    def is_derived(self, layer: torch.nn.Module, name: str) -> bool:
        """Whether post-processing made that parameter, so that no checkpoint has it."""
        return False

    def check_reload(self, fit: Fit) -> None:
        """Raise if the stream needs a `load_all` that would fail or go wrong."""

    def finish(self) -> None:
        """Run the hooks that end every update."""

    def place(self, tensors: Listed, started_from: Listed) -> _Placements:
        meta_tensors, first = _meta_tensors_of(tensors), _meta_tensors_of(started_from)
        found = trace(self.module, self.load_some, meta_tensors)
        lacking = {name: meta for name, meta in first.items() if name not in meta_tensors}
        check_quantization(
            found,
            {name: meta.dtype for name, meta in meta_tensors.items()},
            {name: meta.dtype for name, meta in first.items()},
            needs_codes=self.stored_as in ("fp8", "compressed-tensors"),
        )
        fit = Fit(
            self.module,
            {name: tuple(meta.shape) for name, meta in meta_tensors.items()},
            {name: tuple(meta.shape) for name, meta in first.items()},
            found,
            trace(self.module, self.load_some, lacking),
            self.is_derived,
        )
        fit.check(self.whole_layers(), self.is_converted)
        self.check_reload(fit)
        self.omitted = fit.omitted()
        rearranged = (
            set(meta_tensors) if self.is_offloaded else found.untraced | self._sealed(found)
        )
        by_loader = rearranged | found.computed
        self._placements = [
            Placement(name, view, offset)
            for name, boxes in found.boxes.items()
            if name not in by_loader
            for offset, view in boxes.values()
        ]
        self._unused = list(meta_tensors.keys() - found.boxes.keys() - by_loader)
        self._tables = [t for m in self.module.modules() for t in (m._parameters, m._buffers) if t]
        # Post-processing a layer that the stream leaves out would rearrange it a second time.
        self._steps = [
            (layer, method)
            for layer, method in self.post_processors()
            if not storages_under(layer).isdisjoint(found.written)
        ]
        self._captured = CapturedTensors(self.module) if self.has_graphs else None
        placed = super().place(tensors, started_from)
        return _Placements(
            placed.boxes, placed.unused, True, [*found.computed], [*rearranged], fit.frozen()
        )

    def load(self, names: list[str], whole: _core.WholeTensors, is_complete: bool) -> None:
        def tensors() -> Iterator[tuple[str, torch.Tensor]]:
            for name in names:
                yield name, positions_and_values(whole.read(name), "torch")[1]

        with torch.no_grad(), self._at_the_same_addresses():
            if not is_complete:
                self.load_some(tensors())
            else:
                backup = AttributeBackup(self.module)
                try:
                    self.load_all(tensors())
                except BaseException:
                    # Captured graphs hold the old parameters' addresses.
                    backup.restore()
                    self.recover()
                    raise
        self.devices.join_streams()

    @torch.no_grad()
    def refresh(self) -> None:
        """Run post-processing again, which is safe since it left the placed tensors unchanged."""
        with self._at_the_same_addresses():
            for layer, method in self._steps:
                vars(layer).pop("_already_called_process_weights_after_loading", None)
                method.process_weights_after_loading(layer)
            self.finish()
        super().refresh()

    def _at_the_same_addresses(self) -> contextlib.AbstractContextManager[None]:
        return self._captured.kept() if self._captured else contextlib.nullcontext()

    def _sealed(self, found: Trace) -> set[str]:
        """The tensors of the sealed layers whose loader an update in place would not call."""
        names: set[str] = set()
        for layer in self.sealed_layers():
            writers = {n for each in storages_under(layer) for n in found.writers.get(each, ())}
            if writers.isdisjoint(found.computed):
                names |= writers
        return names

    def _look(self) -> list[int]:
        return [t.data_ptr() for table in self._tables for t in table.values() if t is not None]


def _meta_tensors_of(tensors: Listed) -> dict[str, torch.Tensor]:
    """Meta tensors, in the order of a checkpoint."""
    kinds = {each["name"]: torch_dtype_and_shape(each) for each in tensors}
    return {
        name: torch.empty(kinds[name][1], dtype=kinds[name][0], device="meta")
        for name in sorted(kinds, key=natural_key)
    }
