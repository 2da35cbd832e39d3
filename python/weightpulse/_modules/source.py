"""The trainer's side of a module: what to send for it at each step."""

from __future__ import annotations

import collections
import copy
import functools
import math
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from weightpulse._errors import InvalidArgument, logger
from weightpulse._modules import adapter_base, adapters, dtensors, pretrained, zero
from weightpulse._modules.casts import cast_for
from weightpulse._modules.checkpoint_names import Form, choose_form
from weightpulse._modules.layers import layers_of
from weightpulse._modules.live import Live, is_flattened, unwrapped, walk
from weightpulse._tensors.borrowed import Weights, is_distributed, is_on_device, tied_groups
from weightpulse._tensors.settings import Settings
from weightpulse._tracing.views import Tensors, Views


@dataclass(frozen=True, eq=False)
class ModulePlan:
    """What is known of a module at one step.

    Attributes:
        places: Stays equal while the module's tensors keep their memory.
        signature: The names, shapes, dtypes and ties for which `layout` was traced.
        is_in_place: Every published tensor is a contiguous view of a plain tensor of the module.
        config: The state of the module's configs from which `files` were made.
    """

    module: weakref.ref[Any]
    live: Live
    is_flattened: bool
    places: object
    signature: object
    layout: Layout
    is_in_place: bool
    config: object = None
    files: dict[str, bytes] | None = None


def plan_module(
    module: Any, settings: Settings, earlier: ModulePlan | None, *, is_anchor: bool = False
) -> tuple[ModulePlan, Tensors]:
    """Return the plan and the live tensors, reusing whatever is still valid in `earlier`."""
    plan = earlier if earlier and earlier.module() is module else None
    if not plan and is_flattened(module, across_ranks=True):
        _allow_gathering("FullyShardedDataParallel has flattened the parameters", settings)
    live = plan.live if plan else Live(in_ranks=settings.in_ranks)
    flattened = plan.is_flattened if plan else is_flattened(module)
    tensors, places = live.look(module)
    if flattened:
        _tie_equal_copies(unwrapped(module), tensors)
    if not plan or plan.places != places:
        signature = (
            [(name, tensor.shape, tensor.dtype) for name, tensor in tensors.items()],
            [list(group) for group in tied_groups(tensors) if len(group) > 1],
        )
        if not plan or plan.signature != signature:
            layout = Layout(unwrapped(module), tensors, settings, is_anchor)
            plan = ModulePlan(weakref.ref(module), live, flattened, None, signature, layout, False)
        is_in_place = plan.layout.is_all_views and all(map(_is_plain_memory, tensors.values()))
        plan = replace(plan, places=places, is_in_place=is_in_place)
    if settings.sends_files and (config := plan.layout.config_of(module)) != plan.config:
        plan = replace(plan, config=copy.deepcopy(config), files=plan.layout.files_of(module))
    return plan, tensors


class Layout:
    """How a module's tensors become the published ones. It is traced once, and never changes.

    Attributes:
        cast: The settings' cast, extended to spare the tensors that the module keeps in float32.
        views: The JSON that tells a worker where the published tensors lie in its own module.
        buffers: The published names of the module's buffers.
        tied: Maps each tied name that the checkpoint leaves out to the name that stays.
        layers: The layer of each matrix, if there is a recipe.
        is_all_views: No published tensor needs to be computed, copied or gathered.
    """

    def __init__(self, model: Any, tensors: Tensors, settings: Settings, is_anchor: bool) -> None:
        self._settings = settings
        if not settings.in_ranks:
            for name in (name for name, tensor in tensors.items() if is_distributed(tensor)):
                _allow_gathering(
                    f'tensor "{name}" is a DTensor that is sharded over ranks', settings
                )
        # A transform is written for the names in the state dict.
        is_live = settings.transform is not None
        form = self._form = (
            Form(Views())
            if is_live and not settings.peft
            else choose_form(model, tensors, settings, is_anchor)
        )
        if form.merger and any(map(zero.is_stand_in, tensors.values())):
            raise InvalidArgument('an adapter cannot be merged under ZeRO-3; pass peft="adapter"')
        if form.is_adapter:
            adapter_base.refuse_trained_base(model, tensors, form.views)
            form.views.base = adapter_base.base_digests(model, tensors, form.views, _whole)
        memory, model = form.memory(tensors), form.model_of(model)
        saved_tensors = self._saved_tensors = form.views.all_saved(memory)
        self._splits: dict[str, bool] = {}  # What `_can_split` has answered so far.
        buffers = {prefix + name for prefix, each in walk(model) for name in each._buffers}
        self.buffers = [
            name for name, saved in saved_tensors.items() if saved.boxes[0].memory in buffers
        ]
        dtypes = {
            name: memory[saved.boxes[0].memory].dtype for name, saved in saved_tensors.items()
        }
        self.tied = form.views.tied
        matrices = {n: s.boxes[0].memory for n, s in saved_tensors.items() if len(s.shape) > 1}
        matrices |= {name: name for name in self.tied}
        self.layers = layers_of(model, matrices, self.tied) if settings.recipe else {}
        self.cast, self.views = settings.cast, ""
        if not is_live:
            self.cast = cast_for(
                settings.cast, model, form.views, saved_tensors, dtypes, settings.found, is_anchor
            )
            self.views = form.views.dumps()
        self.is_all_views = not form.merger and all(
            saved.is_view and self._can_split(name, memory[saved.boxes[0].memory])
            for name, saved in saved_tensors.items()
        )
        sizes: collections.Counter[torch.dtype] = collections.Counter()
        for name, dtype in dtypes.items():
            if dtype.is_floating_point and dtype.itemsize > 1:
                sizes[dtype] += math.prod(saved_tensors[name].shape)
        usual = max(sizes, key=sizes.__getitem__, default=None)
        self._dtype = getattr(torch, self.cast.dtype) if usual == torch.float32 else usual

    def weights(self, tensors: Tensors) -> Weights | Iterator[tuple[str, Any]]:
        """Return a mapping of views if those will do, else an iterator that copies one by one."""
        pairs = self._pairs(tensors)
        return dict(pairs) if self.is_all_views else pairs

    def strided(self, tensors: Tensors) -> Weights | None:
        """Return the tensors as strided views of device memory, or None if `weights` must be used.

        Such views take the place of copies, so the GPU can compare all the tensors in one pass.
        """
        if self.is_all_views or self._form.merger:
            return None
        memory, weights = self._form.memory(tensors), dict[str, Any]()
        for name, saved in self._saved_tensors.items():
            places = [(box, memory[box.memory]) for box in saved.boxes]
            if saved.is_view and places[0][1].is_contiguous():
                weights[name] = saved.read(memory.__getitem__)
            elif is_on_device(places[0][1]) and (placed := saved.placed(places)):
                weights[name] = placed
            else:
                return None
        return weights

    def config_of(self, module: Any) -> object:
        """Return all that `files_of` depends on."""
        model = self._form.model_of(module)
        return [*pretrained.settings_of(model), self._form.is_adapter and model.peft_config]

    def files_of(self, module: Any) -> dict[str, bytes]:
        """Return the config files that override the files in the settings' folder."""
        form, model, given = self._form, self._form.model_of(module), self._settings.files
        if form.is_adapter:
            save = functools.partial(adapters.save_adapter_config, model)
        else:
            if not self._settings.transform:
                pretrained.refuse_wrapper(model)
            save = functools.partial(
                pretrained.save_configs, model, dtype=self._dtype, unties=form.unties
            )
        files = pretrained.files_from(save)
        if not given or form.unties:
            return files
        is_nested = any("language_model." in name for name in self._saved_tensors)
        return pretrained.under_given(files, given, model, is_nested)

    def _can_split(self, name: str, tensor: Any) -> bool:
        saved = self._saved_tensors[name]
        is_flat = zero.is_stand_in(tensor)
        if not (is_flat or is_distributed(tensor)) or (
            saved.is_view and saved.shape == tensor.shape
        ):
            return True
        if name not in self._splits:
            splits = saved.is_view if is_flat else dtensors.splits_cleanly(saved, tensor)
            if not splits and all(self._splits.values()):
                _allow_gathering(
                    f'saving moves elements between ranks, as for "{name}"', self._settings
                )
            self._splits[name] = splits
        return self._splits[name]

    def _pairs(self, tensors: Tensors) -> Iterator[tuple[str, Any]]:
        memory, merger = self._form.memory(tensors), self._form.merger

        def get(name: str) -> Any:
            return merger.get(name) if merger and merger.computes(name) else memory[name]

        gathered = functools.lru_cache(1)(lambda name: _whole(get(name)))
        try:
            for name, saved in self._saved_tensors.items():
                tensor = get(saved.boxes[0].memory)
                if zero.is_stand_in(tensor) and self._can_split(name, tensor):
                    if run := zero.own_run(tensor, saved):
                        yield name, run
                elif saved.is_view and saved.shape == tensor.shape:
                    yield name, tensor
                elif not is_distributed(tensor) or not self._can_split(name, tensor):
                    yield name, saved.read(gathered)
                elif run := dtensors.own_run(saved, tensor):
                    yield name, run
        finally:
            if merger:
                merger.forget()


def _whole(tensor: Any) -> Any:
    if zero.is_stand_in(tensor):
        return zero.gathered(tensor)
    return tensor.detach().full_tensor() if is_distributed(tensor) else tensor


def _allow_gathering(cause: str, settings: Settings) -> None:
    if not settings.in_ranks:
        raise InvalidArgument(f"{cause}; call weightpulse.torch.ShardedPublisher on every rank")
    logger.warning("%s, so publishing gathers them from all ranks", cause)


def _is_plain_memory(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and not (is_distributed(tensor) or zero.is_stand_in(tensor))


def _tie_equal_copies(model: Any, tensors: Tensors) -> None:
    for name, first in pretrained.declared_ties(model).items():
        if {name, first} <= tensors.keys() and torch.equal(
            tensors[name].view(torch.uint8), tensors[first].view(torch.uint8)
        ):
            tensors[name] = tensors[first]
