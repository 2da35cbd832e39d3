"""What kind of layer each matrix of a checkpoint belongs to."""

import enum
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from weightpulse._modules.live import walk
from weightpulse._tensors.placements import Shape


class Kind(str, enum.Enum):
    LINEAR = "linear"  # One expert's matrix too.
    HEAD = "head"
    EMBEDDING = "embedding"
    FUSED_EXPERTS = "fused experts"
    OTHER = "other"


class Layer(NamedTuple):
    kind: Kind
    names: tuple[str, ...]  # The layer's name in the checkpoint, then in memory if different.


_KINDS_BY_NAME = {
    Kind.HEAD: re.compile("lm_head|embed_out"),
    Kind.EMBEDDING: re.compile(".*embed.*|wte|wpe|shared"),
}
# Engines build a router in 16 bits, even one that is a plain Linear or has one inside it.
_ROUTER = re.compile(
    r"(^|\.)(gate|router|shared_expert_gate)(\.(classifier|layer|linear|proj|wg))?$"
)


def layer_by_name(name: str, shape: Shape) -> Layer | None:
    """Guess the layer of a tensor that has no module. None unless the tensor is its matrix."""
    layer, _, last = name.rpartition(".")
    if len(shape) == 3 and "experts" in layer.split("."):
        return Layer(Kind.FUSED_EXPERTS, (layer,))
    if len(shape) != 2 or last != "weight":
        return None
    if _ROUTER.search(layer):
        return Layer(Kind.OTHER, (layer,))
    own = layer.rpartition(".")[2]
    kinds = (kind for kind, pattern in _KINDS_BY_NAME.items() if pattern.fullmatch(own))
    return Layer(next(kinds, Kind.LINEAR), (layer,))


def layers_of(model: Any, tensors: Mapping[str, tuple[Shape, str]]) -> dict[str, Layer]:
    """Return each matrix's layer. `tensors` maps checkpoint names to (shape, name in `model`)."""
    modules = dict(walk(model))
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    delicate = [
        re.compile(each.replace("*", ".*"))
        for key in ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict")
        for each in getattr(model, key, None) or ()
    ]
    layers = {}
    for name, (shape, in_memory) in tensors.items():
        owner = in_memory.rpartition(".")[0]
        layer, module = layer_by_name(name, shape), modules.get(f"{owner}." if owner else "")
        if not layer:
            continue
        kind = Kind.LINEAR if owner.endswith("experts") else _kind_of(module)
        if layer.kind in (Kind.FUSED_EXPERTS, Kind.HEAD, Kind.OTHER):
            kind = layer.kind
        elif module is head and head is not None:
            kind = Kind.HEAD
        elif kind == Kind.LINEAR and any(each.search(in_memory) for each in delicate):
            kind = Kind.OTHER
        layers[name] = Layer(kind, tuple(dict.fromkeys([*layer.names, owner])))
    return layers


def _kind_of(module: Any) -> Kind:
    # PEFT's wrappers hold the layer.
    while inner := getattr(module, "base_layer", getattr(module, "original_module", None)):
        module = inner
    if isinstance(module, torch.nn.Embedding):
        return Kind.EMBEDDING
    # A subclass of Linear computes in its own way, so loaders do not quantise it.
    own = next(each for each in type(module).__mro__ if not each.__name__.startswith("FSDP"))
    return Kind.LINEAR if own is torch.nn.Linear else Kind.OTHER
