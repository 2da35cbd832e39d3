"""What kind of module holds each matrix of a checkpoint, which decides whether it is quantised."""

import re
from collections.abc import Container, Mapping
from typing import Any

import torch

from weightpulse._core import LayerKind
from weightpulse._modules.adapters import within_adapter
from weightpulse._modules.live import walk
from weightpulse._modules.pretrained import is_transformer

# The kind, the name in memory, and whether the checkpoint leaves the matrix out as tied.
Layer = tuple[LayerKind, str, bool]


def layers_of(model: Any, matrices: Mapping[str, str], tied: Container[str]) -> dict[str, Layer]:
    """`matrices` maps names in the checkpoint to names in `model`."""
    modules = dict(walk(model))
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    delicate = [
        re.compile(each.replace("*", ".*"))
        for key in ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict")
        for each in getattr(model, key, None) or ()
    ]
    in_towers = _outside_language_model(model)
    layers = {}
    for name, in_memory in matrices.items():
        owner = in_memory.rpartition(".")[0]
        module = modules.get(f"{owner}." if owner else "")
        kind = LayerKind.LINEAR if owner.endswith("experts") else _kind_of(module)
        if module is head and head is not None:
            kind = LayerKind.HEAD
        elif kind == LayerKind.LINEAR and (
            id(module) in in_towers or any(each.search(in_memory) for each in delicate)
        ):
            kind = LayerKind.OTHER
        layers[name] = kind, owner, name in tied
    return layers


def _outside_language_model(model: Any) -> set[int]:
    """Engines build many towers and projectors in 16 bits, whatever the config says."""
    if not is_transformer(model) or getattr(model.config, "is_encoder_decoder", False):
        return set()
    decoder = model.get_decoder()
    if getattr(decoder, "config", model.config) is model.config:
        return set()
    return set(map(id, model.modules())) - set(map(id, decoder.modules()))


def _kind_of(module: Any) -> LayerKind:
    module = within_adapter(module)
    if isinstance(module, torch.nn.Embedding):
        return LayerKind.EMBEDDING
    # A subclass of Linear computes in its own way, so loaders do not quantise it.
    own = next(each for each in type(module).__mro__ if not each.__name__.startswith("FSDP"))
    return LayerKind.LINEAR if own is torch.nn.Linear else LayerKind.OTHER
