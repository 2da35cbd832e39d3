"""Checks a traced stream against its model, before anything is paused or written."""

import collections
from collections.abc import Mapping

import torch

from weightpulse._engines.trace import Trace
from weightpulse._errors import SchemaMismatch, logger
from weightpulse._modules.trace import storage_of
from weightpulse._modules.views import Shape

Shapes = Mapping[str, Shape]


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
