"""The worker's side of a module or a state dict: its tensors under the stream's names."""

import collections
import math
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch

from weightpulse import _core
from weightpulse._devices.bits import as_integers
from weightpulse._devices.portable import wait_for
from weightpulse._errors import InvalidArgument, SchemaMismatch
from weightpulse._modules import adapter_base, adapters, casts, pretrained
from weightpulse._modules.checkpoint_names import saved_forms
from weightpulse._modules.live import Live, is_flattened, local_if_whole, unwrapped
from weightpulse._tensors.borrowed import (
    Transform,
    Weights,
    has_memory,
    is_distributed,
    tie_key,
)
from weightpulse._tensors.places import Addresses
from weightpulse._tensors.target import Target, viewed
from weightpulse._tracing.saving import Untraceable
from weightpulse._tracing.views import Box, SavedTensor, Tensors, Views

Wanted = Mapping[str, Mapping[str, Any]]


class _Copy:
    """A host copy of a tensor that the module holds widened, twice, or without its padding.

    The core patches the copy, and `write` then copies all of it into the module.
    """

    def __init__(
        self, saved: SavedTensor, dtype: torch.dtype, places: list[tuple[Box, Any]]
    ) -> None:
        self.host = torch.zeros(saved.shape, dtype=dtype, device="cpu")
        self._places = places

    def read_back(self) -> bool:
        """Copy the module's elements to the host. Return True if the two still differ."""
        for box, tensor in self._places:
            _copy(box.in_saved(self.host), box.in_memory(tensor.detach().contiguous()))
        is_one_to_one = len(self._places) == 1 and self._places[0][1].dtype == self.host.dtype
        return not is_one_to_one and not all(
            torch.equal(
                as_integers(box.in_saved(self.host).to(tensor.dtype)),
                as_integers(box.in_memory(tensor.detach().contiguous()).cpu()),
            )
            for box, tensor in self._places
        )

    def write(self) -> None:
        for box, tensor in self._places:
            dense = tensor.detach().contiguous()
            _copy(box.in_memory(dense), box.in_saved(self.host))
            if not tensor.is_contiguous():
                _copy(tensor.detach(), dense)
            wait_for(tensor.device)


@torch.inference_mode()
def _copy(to: torch.Tensor, source: torch.Tensor) -> None:
    if to.dtype == source.dtype:
        to, source = as_integers(to), as_integers(source)
    to.copy_(source)


class ViewedTarget(Target):
    """`tensors` seen through `views`.

    `widened` gives the stream's dtype for each tensor that has a wider one in memory.
    """

    def __init__(
        self, tensors: Weights, views: Views, widened: Mapping[str, torch.dtype] | None = None
    ) -> None:
        saved_tensors = views.all_saved(tensors)
        self._owners = {
            name: [each for each in owners if each in tensors]
            for name, owners in views.owners(saved_tensors).items()
        }
        self._copies: dict[str, _Copy] = {}
        weights: dict[str, Any] = {}
        # A checkpoint may repeat a tensor's elements, and those cannot be written twice in place.
        taken: collections.Counter[str] = collections.Counter()
        for box in {box for saved in saved_tensors.values() for box in saved.boxes}:
            taken[box.memory] += math.prod(box.size)
        for name, saved in saved_tensors.items():
            distinct = {
                (box, tie_key(tensors[each])): (box, tensors[each])
                for box in saved.boxes
                for each in self._owners[name]
                if views.tied.get(each, each) == box.memory
            }
            first = tensors[saved.boxes[0].memory]
            dtype = (widened or {}).get(name, first.dtype)
            if (
                saved.is_view
                and len(distinct) == 1
                and first.is_contiguous()
                and dtype == first.dtype
            ):
                weights[name] = saved.read(tensors.__getitem__)
            elif (
                (placed := saved.placed(list(distinct.values())))
                and placed.dtype == dtype
                and all(taken[box.memory] <= tensors[box.memory].numel() for box in saved.boxes)
            ):
                weights[name] = placed
            else:
                self._copies[name] = _Copy(saved, dtype, list(distinct.values()))
                weights[name] = self._copies[name].host
        super().__init__(weights)
        self.originals = Addresses(
            {name: tensors[name] for owners in self._owners.values() for name in owners}
        )

    def own_names(self, names: list[str]) -> list[str]:
        return sorted({each for name in names for each in self._owners[name]})

    def read_back(self) -> list[str]:
        return [name for name, copy in self._copies.items() if copy.read_back()]

    def stage(self, names: list[str]) -> Callable[[], None] | None:
        copies = [self._copies[name] for name in names if name in self._copies]

        def write() -> None:
            for copy in copies:
                copy.write()

        return write if copies else None


def _covers(views: Views, tensors: Weights, wanted: Wanted) -> bool:
    if not views.fits(tensors):
        return False
    shapes = views.saved_shapes(tensors)
    return all(shapes.get(name) == each["shape"] for name, each in wanted.items())


def _refuse_ambiguous(views: Views, remedy: str) -> None:
    raise SchemaMismatch(
        f'tensor "{min(views.saved_tensors)}" is laid out in memory otherwise than in a '
        f"checkpoint, under the same name and shape, and nothing tells which is meant; {remedy}"
    )


def fit_mapping(
    tensors: Weights, wanted: Wanted, text: bytes, is_state_dict: bool
) -> Target | None:
    """Return None if the tensors need no views, or if the stream's views do not fit them."""
    views = Views.parse(text)
    if not views.shapes or not _covers(views, tensors, wanted):
        return None
    if views.saved_tensors and not is_state_dict and _covers(Views(), tensors, wanted):
        _refuse_ambiguous(views, "pass the model, or its state_dict()")
    return ViewedTarget(tensors, views)


class ModuleTarget:
    """Looks a module's tensors up afresh. The caller keeps the module alive."""

    def __init__(self, module: Any, transform: Transform | None) -> None:
        if is_flattened(module):
            raise InvalidArgument(
                "FullyShardedDataParallel gives only copies of its parameters; use fully_shard"
            )
        if hasattr(unwrapped(module), "load_weights") and not transform:
            raise InvalidArgument(
                "a module with a load_weights method may hold its weights rearranged; use "
                "weightpulse.torch.PlacedSubscriber, or pass the state_dict() if it does not"
            )
        self._module, self._transform, self._live = weakref.ref(module), transform, Live()
        self._check(*self._look()[:2])

    def places(self) -> object:
        """Return a key that changes when a tensor moves, or an adapter is merged or unmerged."""
        _, _, places = self._look()
        return places, [layer.merged for layer in self._layers if hasattr(type(layer), "merged")]

    def fit(self, wanted: Wanted, text: bytes) -> Target:
        module, tensors, _ = self._look()
        self._check(module, tensors)
        model = unwrapped(module)
        if self._transform:
            made = viewed(tensors, self._transform)
            return fit_mapping(made, wanted, text, is_state_dict=True) or Target(made)
        views = self._choose(model, tensors, wanted, text)
        if adapters.has_adapter(model) and (base := Views.parse(text).base):
            adapter_base.check_base(model, tensors, views, base)
        saved_tensors = views.all_saved(tensors)
        narrower = {
            name: getattr(torch, _core.framework_dtype(wanted[name]["dtype"]))
            for name, saved in saved_tensors.items()
            if wanted.get(name, {}).get("dtype") in {"BF16", "F16"}
            and tensors[saved.boxes[0].memory].dtype == torch.float32
        }
        held = {name: saved_tensors[name].boxes[0].memory for name in narrower}
        declared = {
            name
            for dtype in set(narrower.values())
            for name in casts.kept_wide(model, list(held.values()), dtype)
        }
        return ViewedTarget(
            tensors, views, {n: d for n, d in narrower.items() if held[n] in declared}
        )

    def _look(self) -> tuple[Any, Tensors, object]:
        if (module := self._module()) is None:
            raise InvalidArgument("the module is gone")
        return module, *self._live.look(module)

    def _check(self, module: Any, tensors: Tensors) -> None:
        self._layers = weakref.WeakSet(adapters.adapted_layers(module).values())
        if any(layer.merged for layer in self._layers if hasattr(type(layer), "merged")):
            raise InvalidArgument("the adapter is merged, so the model would ignore it; unmerge it")
        own = {
            each.untyped_storage().data_ptr()
            for each in map(local_if_whole, [*module.parameters(), *module.buffers()])
            if has_memory(each)
        }
        for name, tensor in tensors.items():
            if is_distributed(tensor):
                raise InvalidArgument(f'tensor "{name}" is a DTensor that is sharded over ranks')
            if tensor.numel() and tensor.untyped_storage().data_ptr() not in own:
                raise InvalidArgument(
                    f'state_dict() gives tensor "{name}" as a copy, which the module would not see'
                )

    def _choose(self, model: Any, tensors: Tensors, wanted: Wanted, text: bytes) -> Views:
        told = Views.parse(text)
        if told.shapes and _covers(told, tensors, wanted):
            return told
        may_be_live = _covers(Views(), tensors, wanted)
        has_adapter = adapters.has_adapter(model)
        if may_be_live and has_adapter:
            return Views()
        if has_adapter and not all(name.startswith("base_model.") for name in wanted):
            raise SchemaMismatch(
                "the stream holds a whole model, but this one has a PEFT adapter; "
                'pass the model without it, or publish with peft="adapter"'
            )
        # `load_state_dict(assign=True)` unties what the config ties. Both are then written.
        ties = pretrained.declared_ties(model).items()
        tied = tensors | {n: tensors[other] for n, other in ties if {n, other} <= tensors.keys()}
        first = None
        try:
            for form in saved_forms(model, tied, "adapter" if has_adapter else None):
                first = first or form.views
                if _covers(form.views, tensors, wanted):
                    if may_be_live and form.views.saved_tensors and not text:
                        _refuse_ambiguous(
                            form.views, "publish the model, or pass its state_dict() here"
                        )
                    return form.views
        except Untraceable:
            if not may_be_live or text:
                raise
        return first if first and not may_be_live else Views()
