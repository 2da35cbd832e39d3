"""Checks a traced stream against its model, before anything is paused or written."""

import collections
import re
from collections.abc import Mapping

import torch

from weightpulse._engines.trace import Trace
from weightpulse._errors import SchemaMismatch, logger
from weightpulse._modules.trace import storage_of
from weightpulse._modules.views import Shape
from weightpulse._tensors.borrowed import dtype_name

Shapes = Mapping[str, Shape]
Dtypes = Mapping[str, torch.dtype]

_CODED_PART = re.compile(r"weight(_packed|_scale|_scale_inv|_global_scale|_zero_point)?")


def check_quantization(found: Trace, stream: Dtypes, first: Dtypes, needs_codes: bool) -> None:
    """Raise SchemaMismatch unless the stream is quantised as the model is.

    A loader casts whatever it is given, and keeps or skips a scale without a word.

    Args:
        first: As for `check_fit`.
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
    taken = used | found.failed.keys() | found.kept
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
    """A cast within a sort keeps the meaning."""
    is_plain = dtype.is_floating_point and (dtype.itemsize > 1 or "scale" in part)
    return "float" if is_plain else dtype_name(dtype)


def _spelt(parts: dict[str, str]) -> str:
    return " and ".join(f"{dtype} {part}" for part, dtype in sorted(parts.items()))


def check_fit(
    module: torch.nn.Module, found: Trace, stream: Shapes, first: Shapes, is_converted: bool
) -> None:
    """Raise SchemaMismatch if loading the stream would leave the model with wrong weights.

    Args:
        first: The checkpoint that the model started from, which shows what a whole one has and
            what the loader takes. Empty if that is not known.
        is_converted: The model's memory may be in a form that its loader cannot write to.
    """
    # Loaders cut and pad tensors to size without a word.
    for name in stream:
        if name in first and first[name] != stream[name]:
            raise SchemaMismatch(
                f'tensor "{name}" is {list(stream[name])} in the stream, '
                f"but {list(first[name])} in the model's checkpoint"
            )
    for name, error in found.failed.items():
        is_unknown = isinstance(error, (KeyError, ValueError))
        if name not in first and (is_unknown or not is_converted):
            raise SchemaMismatch(f'the model\'s loader refuses tensor "{name}": {error!r}')
    lacking = sorted(first.keys() - stream.keys())
    if first and not lacking:
        return
    untraced = found.failed.keys() | found.kept
    if untraced:
        blocks = set(map(_block_of, untraced)) if stream.keys() <= first.keys() else set()
        for name in lacking:
            if _block_of(name) in blocks:
                raise SchemaMismatch(f'the stream lacks tensor "{name}", but has its neighbours')
        return

    unloaded = []
    for name, storage, size in _storages(module):
        written = sum(found.written.get(storage, {}).values())
        if not (writers := found.writers.get(storage)):
            unloaded.append(name)
        elif written < size:
            near = [each for each in lacking if _block_of(each) in set(map(_block_of, writers))]
            if near or not first or not writers <= first.keys():
                raise SchemaMismatch(
                    f'the stream fills only {written} of the {size} bytes of parameter "{name}"'
                    + (f'; it lacks "{near[0]}"' if near else "")
                )
    if not unloaded:
        return
    used = found.boxes.keys() | found.computed
    strangers = sorted(stream.keys() - first.keys() - used)
    summary = f'the stream has nothing for {len(unloaded)} parameters, such as "{unloaded[0]}"'
    if strangers and first:
        raise SchemaMismatch(f'{summary}, and the model\'s loader ignores its "{strangers[0]}"')
    if not first:
        raise SchemaMismatch(f"{summary}, and the model has no known checkpoint to take them from")
    logger.warning("%s; they keep the values that they started with", summary)


def _block_of(name: str) -> str:
    """Such as "layers.3.self_attn" for "layers.3.self_attn.k_proj.weight"."""
    return name.rsplit(".", 2)[0]


def _storages(module: torch.nn.Module) -> list[tuple[str, int, int]]:
    """A parameter's name, its storage, and the bytes there that a checkpoint must fill."""
    names: dict[int, str] = {}
    sizes: dict[int, dict[int, int]] = collections.defaultdict(dict)
    for name, parameter in module.named_parameters():
        # Checkpoints may leave out a scalar. vLLM marks what is padded beyond what they have.
        if parameter.numel() > 1:
            is_padded = getattr(parameter, "fill_on_reload", False)
            names.setdefault(storage_of(parameter), name)
            sizes[storage_of(parameter)][parameter.data_ptr()] = (
                0 if is_padded else parameter.nbytes
            )
    return [(name, storage, sum(sizes[storage].values())) for storage, name in names.items()]
