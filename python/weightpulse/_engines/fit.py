"""Checks a traced stream against its model, before anything is paused or written."""

import collections
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch

from weightpulse._errors import SchemaMismatch
from weightpulse._tensors.borrowed import dtype_name
from weightpulse._tensors.placements import Shape
from weightpulse._tracing.loading import Trace
from weightpulse._tracing.state import storage_of, storages_of

Shapes = Mapping[str, Shape]
Dtypes = Mapping[str, torch.dtype]

# An engine works out the order of a packed layer's columns if the checkpoint has none.
_OPTIONAL = re.compile(r"g_idx")
_CODED_PART = re.compile(r"weight(_packed|_scale|_scale_inv|_global_scale|_zero_point)?")


def check_quantization(found: Trace, stream: Dtypes, first: Dtypes, needs_codes: bool) -> None:
    """Raise SchemaMismatch unless the stream is quantised as the model is.

    A loader silently casts whatever it is given, and silently keeps or skips a scale.

    Args:
        first: As in `Fit`.
        needs_codes: The model's config says that its checkpoint is quantised.
    """
    advice = "; publish with the model's own recipe as `quantize`, or with none if it has none"
    ours, theirs = _coded_parts(stream), _coded_parts(first)
    for layer, parts in ours.items():
        if (wanted := theirs.get(layer, parts)) != parts:
            raise SchemaMismatch(
                f'layer "{layer}" has {_spelt(parts)} in the stream, '
                f"but {_spelt(wanted)} in the model's checkpoint{advice}"
            )
    used = found.boxes.keys() | found.computed
    taken = used | found.untraced
    for name in sorted(stream.keys() - first.keys()):
        layer, _, part = name.rpartition(".")
        if part not in ours.get(layer, ()):
            continue
        if name not in taken and f"{layer}.weight" in used:
            raise SchemaMismatch(f'the model\'s loader ignores tensor "{name}"{advice}')
        sorts = [_sort_of(part, each) for each in found.casts.get(name, ())]
        if len(set(sorts)) > 1:
            raise SchemaMismatch(
                f'the model\'s loader casts tensor "{name}" from {sorts[0]} to {sorts[1]}{advice}'
            )
    if needs_codes and not first and not any(len(parts) > 1 for parts in ours.values()):
        raise SchemaMismatch(f"the model is quantised, but the stream is not{advice}")


def _coded_parts(dtypes: Dtypes) -> dict[str, dict[str, str]]:
    """For each layer, the tensors that make up its weight."""
    layers: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for name, dtype in dtypes.items():
        layer, _, part = name.rpartition(".")
        if _CODED_PART.fullmatch(part):
            layers[layer][part] = _sort_of(part, dtype)
    return dict(layers)


def _sort_of(part: str, dtype: torch.dtype) -> str:
    """Return "float" or the dtype's name. A cast between dtypes of one sort keeps the meaning."""
    is_plain = dtype.is_floating_point and (dtype.itemsize > 1 or "scale" in part)
    return "float" if is_plain else dtype_name(dtype)


def _spelt(parts: dict[str, str]) -> str:
    return " and ".join(f"{dtype} {part}" for part, dtype in sorted(parts.items()))


@dataclass(frozen=True)
class Fit:
    """Compares a stream's tensors with those of a model's blueprint.

    Attributes:
        first: The shapes in the checkpoint that the model started from. They show what a whole
            checkpoint has and what the loader takes. Empty if that checkpoint is not known.
        found: The trace of the stream's tensors.
        lacking: The trace of the tensors that only `first` has.
        shared: The storages that stand for parameters of another model.
    """

    module: torch.nn.Module
    stream: Shapes
    first: Shapes
    found: Trace
    lacking: Trace
    shared: set[int]

    def check(self, whole_layers: Iterable[torch.nn.Module]) -> None:
        """Raise SchemaMismatch if loading the stream would leave the model with wrong weights.

        Args:
            whole_layers: The layers that the engine can only load or process as a whole.
        """
        self._check_tensors()
        self._check_neighbours(whole_layers)
        self._check_filled()
        self._check_unloaded()

    def omitted(self) -> set[int]:
        """The storages that hold tensors of `first` which the stream lacks."""
        if self.lacking.untraced and not self.found.untraced:
            return {each.storage for each in self._unloaded()}
        return self.lacking.written.keys() - self.found.written.keys()

    def frozen(self) -> list[str]:
        """The tensors of `first` that the model holds, and that the stream lacks."""
        omitted = self.omitted()
        names = {name for storage in omitted for name in self.lacking.writers.get(storage, ())}
        return sorted(names | self.lacking.untraced if omitted else ())

    def _check_tensors(self) -> None:
        # Loaders silently cut and pad tensors to size.
        for name, shape in self.stream.items():
            if self.first.get(name, shape) != shape:
                raise SchemaMismatch(
                    f'tensor "{name}" is {list(shape)} in the stream, '
                    f"but {list(self.first[name])} in the model's checkpoint"
                )
        for name, error in self.found.failed.items():
            if name not in self.first:
                raise SchemaMismatch(f'the model\'s loader refuses tensor "{name}": {error!r}')

    def _check_neighbours(self, whole_layers: Iterable[torch.nn.Module]) -> None:
        """Refuse a stream that has only some of a layer's tensors.

        An engine would clear the missing tensor, or rearrange it a second time.
        """
        absent: set[str] = set()
        if self.stream.keys() <= self.first.keys():
            blocks = set(map(_block_of, self.found.untraced))
            layers = set(map(_layer_of, self.stream))
            absent |= {n for n in self.first.keys() - self.stream.keys() if _block_of(n) in blocks}
            absent |= {n for n in self.lacking.untraced if _layer_of(n) in layers}
        for layer in whole_layers:
            own = storages_of(layer.parameters(recurse=False))
            if not own.isdisjoint(self.found.written):
                for storage in own.difference(self.found.written):
                    absent |= self.lacking.writers.get(storage, set())
        if absent:
            raise SchemaMismatch(
                f'the stream lacks tensor "{min(absent)}", but has its neighbours; '
                "publish the whole layer"
            )

    def _check_filled(self) -> None:
        lacking = sorted(self.first.keys() - self.stream.keys())
        if self.found.untraced or (self.first and not lacking):
            return
        for each in self._parameters():
            writers = self.found.writers.get(each.storage)
            written = sum(self.found.written.get(each.storage, {}).values())
            if not writers or written >= each.size:
                continue
            blocks = set(map(_block_of, writers))
            near = [name for name in lacking if _block_of(name) in blocks]
            if near or not writers <= self.first.keys():
                raise SchemaMismatch(
                    f"the stream fills only {written} of the {each.size} bytes of parameter "
                    f'"{each.name}"' + (f'; it lacks "{near[0]}"' if near else "")
                )

    def _check_unloaded(self) -> None:
        untraced = {_place_of(name) for name in self.found.untraced}
        unloaded = [each for each in self._unloaded() if not _is_near(each.name, untraced)]
        ignored = self.stream.keys() - self.found.boxes.keys() - self.found.computed
        ignored -= self.found.untraced
        # Post-processing may have renamed a parameter, so that the loader no longer finds it.
        blocks = {
            _block_of(each.name): each.name
            for each in unloaded
            if each.storage not in self.lacking.written and not self.found.untraced
        }
        if stale := sorted(name for name in ignored if _block_of(name) in blocks):
            raise SchemaMismatch(
                f'the model\'s loader ignores tensor "{stale[0]}", and nothing loads the '
                f'parameter "{blocks[_block_of(stale[0])]}" beside it'
            )
        omitted = self.omitted()
        names = [each.name for each in unloaded if not self.first or each.storage in omitted]
        if not names:
            return
        summary = f'the stream has nothing for {len(names)} parameters, such as "{names[0]}"'
        if not self.first:
            raise SchemaMismatch(
                f"{summary}, and the model has no known checkpoint to take them from"
            )
        if strangers := sorted(ignored - self.first.keys()):
            raise SchemaMismatch(f'{summary}, and the model\'s loader ignores its "{strangers[0]}"')

    def _unloaded(self) -> list["_Parameter"]:
        return [each for each in self._parameters() if not self.found.writers.get(each.storage)]

    def _parameters(self) -> list["_Parameter"]:
        """One entry for each storage. Scalars are left out, since checkpoints may lack them."""
        found: dict[int, _Parameter] = {}
        for name, parameter in self.module.named_parameters():
            if (
                parameter.numel() <= 1
                or _OPTIONAL.search(name)
                or storage_of(parameter) in self.shared
            ):
                continue
            storage = storage_of(parameter)
            each = found.setdefault(storage, _Parameter(name, storage, {}))
            # vLLM marks what is padded beyond what checkpoints have.
            is_padded = getattr(parameter, "fill_on_reload", False)
            each.parts[int(parameter.storage_offset())] = 0 if is_padded else parameter.nbytes
        return list(found.values())


@dataclass(frozen=True)
class _Parameter:
    name: str
    storage: int
    parts: dict[int, int]  # The bytes at each offset that a checkpoint must fill.

    @property
    def size(self) -> int:
        return sum(self.parts.values())


def _layer_of(name: str) -> str:
    return name.rpartition(".")[0]


def _block_of(name: str) -> str:
    """Such as "layers.3.self_attn" for "layers.3.self_attn.k_proj.weight"."""
    return name.rsplit(".", 2)[0]


def _place_of(name: str) -> tuple[str, ...]:
    """The part of a layer's name that engines keep: from its number on, or else its last word."""
    words = _layer_of(name).split(".")
    start = next((at for at, word in enumerate(words) if word.isdigit()), len(words) - 1)
    return tuple(words[start:])


def _is_near(parameter: str, places: set[tuple[str, ...]]) -> bool:
    """Whether a tensor from one of these places may load into the parameter, which may be fused."""
    own = _place_of(parameter)
    shared = own[: max(2, len(own) - 1)]
    return any(place[: len(shared)] == shared for place in places)
