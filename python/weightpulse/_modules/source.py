"""The trainer's side of a module: what to send for it at each step."""

import collections
import copy
import functools
import glob
import math
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from weightpulse import _core
from weightpulse._errors import InvalidArgument, logger
from weightpulse._modules import adapters, pretrained, ranks, zero
from weightpulse._modules.forms import Form, saved_forms
from weightpulse._modules.layers import Layer, layers_of
from weightpulse._modules.live import Live, Tensors, is_flattened, unwrapped, walk
from weightpulse._modules.trace import Untraceable
from weightpulse._modules.views import Views
from weightpulse._tensors.borrowed import (
    Weights,
    dtype_name,
    is_distributed,
    is_on_device,
    tied_groups,
)
from weightpulse._tensors.outlet import Peft

Found = Mapping[str, Mapping[str, Any]]


class ModuleSource:
    """Traces a module once, and again only if its tensors' names, shapes, dtypes or ties change.

    Args:
        found: The tensors of the stream. It keeps to their names if the module has such a form.
        is_live: Sends the state dict as it is, unless `peft` says otherwise.
        in_ranks: Every rank calls it, and sends its own share.
    """

    def __init__(
        self,
        cast: _core.Cast,
        peft: Peft | None = None,
        found: Found | None = None,
        *,
        is_live: bool = False,
        in_ranks: bool = False,
    ) -> None:
        self._asked, self._peft, self._found = cast, peft, found or {}
        self._is_live, self._in_ranks = is_live, in_ranks
        self._module: weakref.ref[Any] | None = None
        self._outline: object = None
        self._settings: object = None
        self._layers: dict[str, Layer] | None = None
        self.is_all_views = False
        self.cast = cast
        self.views = ""
        self.buffers: set[str] = set()  # Their names on the wire.
        self.places: object = None

    def look(self, module: Any) -> Tensors:
        """Return the live tensors, for `weights`. It sets `places`, `cast` and `views`."""
        if not self._module or self._module() is not module:
            self._is_flattened = is_flattened(module)
            if is_flattened(module, across_ranks=True):
                self._allow_gathering("FullyShardedDataParallel has flattened the parameters")
            self._live = Live(in_ranks=self._in_ranks)
            self._module, self._outline = weakref.ref(module), None
        tensors, places = self._live.look(module)
        if self._is_flattened:
            _tie_equal_copies(unwrapped(module), tensors)
        if places != self.places or self._outline is None:
            outline = (
                [(name, tensor.shape, tensor.dtype) for name, tensor in tensors.items()],
                [list(group) for group in tied_groups(tensors) if len(group) > 1],
            )
            if outline != self._outline:
                self._outline = None
                self._trace(unwrapped(module), tensors)
                self._outline, self._settings = outline, None
            self.is_in_place = self.is_all_views and all(
                t.is_contiguous() for t in tensors.values()
            )
        self.places = places
        return tensors

    def weights(self, tensors: Tensors) -> Weights | Iterator[tuple[str, Any]]:
        """Return views if they will do, and else an iterator that copies a tensor at a time."""
        pairs = self._pairs(tensors)
        return dict(pairs) if self.is_all_views else pairs

    def strided(self, tensors: Tensors) -> Weights | None:
        """Return the tensors where they lie, if strided views on a device take the place of copies.

        The GPU can then compare them all in one pass.
        """
        if self.is_all_views or self._form.merger:
            return None
        memory, weights = self._form.memory(tensors), dict[str, Any]()
        for name, wire in self._wires.items():
            places = [(box, memory[box.memory]) for box in wire.boxes]
            if wire.is_view and places[0][1].is_contiguous():
                weights[name] = wire.read(memory.__getitem__)
            elif is_on_device(places[0][1]) and (strided := wire.strided(places)):
                weights[name] = strided
            else:
                return None
        return weights

    def layers(self, module: Any) -> tuple[dict[str, Layer], dict[str, str]]:
        """Return the layer of each matrix, and the tied names that the checkpoint leaves out."""
        twins = self._form.views.twins
        if self._layers is None:
            tensors = {name: (w.shape, w.boxes[0].memory) for name, w in self._wires.items()}
            tensors |= {name: (self._form.views.shapes[name], name) for name in twins}
            self._layers = layers_of(self._form.model_of(module), tensors)
        return self._layers, twins

    def new_files(self, module: Any, given: Path | None) -> dict[str, bytes] | None:
        """Return the config files to lay over those in `given`, unless they are as last time."""
        form, model = self._form, self._form.model_of(module)
        settings = [*pretrained.settings_of(model), form.is_adapter and model.peft_config]
        if settings == self._settings:
            return None
        if form.is_adapter:
            save = functools.partial(adapters.save_adapter_config, model)
        else:
            save = functools.partial(
                pretrained.save_configs, model, dtype=self._dtype, unties=form.unties
            )
        files = pretrained.files_from(save)
        if given and not form.unties:
            files = pretrained.under_given(files, given)
        self._settings = copy.deepcopy(settings)
        return files

    def _allow_gathering(self, cause: str) -> None:
        if not self._in_ranks:
            raise InvalidArgument(f"{cause}; call weightpulse.torch.ShardedPublisher on every rank")
        logger.warning("%s, so publishing gathers them from all ranks", cause)

    def _choose(self, model: Any, tensors: Tensors) -> Form:
        live = Form(Views())
        if self._is_live and not self._peft:
            return live
        found = {name: each["shape"] for name, each in self._found.items()}
        may_be_live = bool(found) and live.views.wire_shapes(tensors) == found
        if may_be_live and adapters.has_adapter(model) and not self._peft:
            return live
        keeps, first = self._asked.keeps, None
        try:
            for form in saved_forms(model, tensors, self._peft, lambda a, b: keeps(a) == keeps(b)):
                first = first or form
                if not found or form.views.wire_shapes(form.memory(tensors)) == found:
                    return form
        except Untraceable:
            if not may_be_live:
                raise
        if first and (not may_be_live or first.merger or first.is_adapter):
            return first
        logger.warning(
            "the stream has the names of the model in memory, and keeps them; "
            "engines may skip those, so start a new stream to get the checkpoint's"
        )
        return live

    def _trace(self, model: Any, tensors: Tensors) -> None:
        sharded = [name for name, tensor in tensors.items() if is_distributed(tensor)]
        if sharded and not self._in_ranks:
            self._allow_gathering(f'tensor "{sharded[0]}" is a DTensor that is sharded over ranks')
        form = self._form = self._choose(model, tensors)
        if form.merger and any(map(zero.is_stand_in, tensors.values())):
            raise InvalidArgument('an adapter cannot be merged under ZeRO-3; pass peft="adapter"')
        memory = form.memory(tensors)
        self._wires = form.views.all_wires(memory)
        buffers = {p + name for p, each in walk(form.model_of(model)) for name in each._buffers}
        self.buffers = {n for n, wire in self._wires.items() if wire.boxes[0].memory in buffers}
        self._splits: dict[str, bool] = {}
        self._layers = None
        dtypes = {name: memory[wire.boxes[0].memory].dtype for name, wire in self._wires.items()}
        self.cast = (
            self._cast_for(form, form.model_of(model), dtypes) if not self._is_live else self._asked
        )
        self.views = "" if self._is_live else form.views.dumps()
        self.is_all_views = not form.merger and all(
            wire.is_view and self._can_split(name, memory[wire.boxes[0].memory])
            for name, wire in self._wires.items()
        )
        sizes: collections.Counter[torch.dtype] = collections.Counter()
        for name, dtype in dtypes.items():
            if dtype.is_floating_point and dtype.itemsize > 1:
                sizes[dtype] += math.prod(self._wires[name].shape)
        usual = max(sizes, key=sizes.__getitem__, default=None)
        self._dtype = getattr(torch, self.cast.dtype) if usual == torch.float32 else usual

    def _cast_for(self, form: Form, model: Any, dtypes: dict[str, torch.dtype]) -> _core.Cast:
        """Add what the model and the stream keep wide, and take names in memory for the wire's."""
        narrow, owners = self._asked.dtype, form.views.owners(self._wires)
        patterns = [
            pattern
            for pattern in self._asked.keep
            if any(map(keeps := _core.Cast(keep=[pattern]).keeps, dtypes))
            or not any(map(keeps, form.views.shapes))
        ]
        by_pattern = _core.Cast(dtype=narrow, keep=patterns)
        wide = [
            n for n, dtype in dtypes.items() if dtype == torch.float32 and not by_pattern.keeps(n)
        ]
        if narrow == "float32" or not wide:
            return by_pattern
        held = [each for name in wide for each in owners[name]]
        declared = pretrained.kept_wide(model, held, getattr(torch, narrow))
        listed = [(n, dtype_name(d), self._wires[n].shape, 0, 0, None) for n, d in dtypes.items()]
        needed = {name for name in wide if declared.intersection(owners[name])}
        found = {name: _core.framework_dtype(each["dtype"]) for name, each in self._found.items()}
        if rounded := sorted(name for name in needed if found.get(name) == narrow):
            logger.warning(
                'tensor "%s" should stay float32, but the stream has it as %s', rounded[0], narrow
            )
        kept = needed.difference(rounded).union(_core.scales_by_context(by_pattern, listed))
        kept.update(name for name in wide if any(map(self._asked.keeps, owners[name])))
        if narrow in found.values():
            kept.update(name for name in wide if found.get(name) == "float32")
        return _core.Cast(dtype=narrow, keep=patterns + _patterns_for(kept, wide))

    def _can_split(self, name: str, tensor: Any) -> bool:
        wire = self._wires[name]
        is_flat = zero.is_stand_in(tensor)
        if not (is_flat or is_distributed(tensor)) or (wire.is_view and wire.shape == tensor.shape):
            return True
        if name not in self._splits:
            splits = wire.is_view if is_flat else ranks.splits_cleanly(wire, tensor)
            if not splits and all(self._splits.values()):
                self._allow_gathering(f'saving moves elements between ranks, as for "{name}"')
            self._splits[name] = splits
        return self._splits[name]

    def _pairs(self, tensors: Tensors) -> Iterator[tuple[str, Any]]:
        memory, merger = self._form.memory(tensors), self._form.merger

        def get(name: str) -> Any:
            return merger.get(name) if merger and merger.computes(name) else memory[name]

        @functools.lru_cache(1)
        def gathered(name: str) -> Any:
            tensor = get(name)
            if zero.is_stand_in(tensor):
                return zero.gathered(tensor)
            return tensor.detach().full_tensor() if is_distributed(tensor) else tensor

        try:
            for name, wire in self._wires.items():
                tensor = get(wire.boxes[0].memory)
                if zero.is_stand_in(tensor) and self._can_split(name, tensor):
                    if span := zero.own_span(tensor, wire):
                        yield name, span
                elif wire.is_view and wire.shape == tensor.shape:
                    yield name, tensor
                elif not is_distributed(tensor) or not self._can_split(name, tensor):
                    yield name, wire.read(gathered)
                elif span := ranks.own_span(wire, tensor):
                    yield name, span
        finally:
            if merger:
                merger.forget()


def _tie_equal_copies(model: Any, tensors: Tensors) -> None:
    for name, first in pretrained.declared_ties(model).items():
        if {name, first} <= tensors.keys() and torch.equal(
            tensors[name].view(torch.uint8), tensors[first].view(torch.uint8)
        ):
            tensors[name] = tensors[first]


def _patterns_for(kept: set[str], names: list[str]) -> list[str]:
    """Few globs that match `kept` and no other of `names`, since every step tests each."""

    def ending(name: str) -> str:
        return "".join(name.rpartition(".")[1:])

    mixed = {ending(name) for name in names if name not in kept}
    return sorted(
        {
            "*" + glob.escape(ending(name))
            if "." in name and ending(name) not in mixed
            else glob.escape(name)
            for name in kept
        }
    )
