"""A stand-in for the parts of vLLM 0.35 that the adapters and TRL import.

It keeps vLLM's rules: weights are fused and split across ranks by the model's loader, sparse
patches refuse NaN and integers and must stay outside a reload, and a reload needs every weight.
`make test-vllm` runs the same tests on the real package.
"""

import contextlib
import sys
import types
from collections import namedtuple

import torch

__version__ = "0.35.0"
LLM = RequestOutput = SamplingParams = None

Patch = namedtuple("Patch", "name shape dtype values indices", defaults=[None])


def load_patches(model, patches, *, validate_unique_indices=True):
    assert model.reloaded is None, "sparse patches must stay outside a reload"
    if len({patch.indices is None for patch in patches}) > 1:
        raise ValueError("dense and sparse patches cannot be mixed")
    for patch in patches:
        if patch.indices is None:
            model.load_weights([(patch.name, patch.values.view(patch.shape))])
            continue
        if not patch.dtype.is_floating_point or patch.values.isnan().any():
            raise ValueError("NaN marks what has not changed")
        masked = torch.full(patch.shape, torch.nan, dtype=patch.dtype)
        masked.view(-1)[patch.indices] = patch.values
        model.load_weights([(patch.name, masked)], skip_nan=True)


def start_reload(model):
    model.reloaded = set()


def finish_reload(model, model_config, device):
    missing, model.reloaded = model.places.keys() - model.reloaded, None
    if missing:
        raise RuntimeError(f"a reload needs every weight, but lacks {sorted(missing)}")


class Factory:
    _registry = {}  # noqa: RUF012

    @classmethod
    def register_engine(cls, name, module, class_name):
        if name in cls._registry:
            raise ValueError(f"{name} is already registered")
        cls._registry[name] = module, class_name


class TransferEngine:
    def __init__(self, config, vllm_config, device, model):
        self.model_config, self.device, self.model = vllm_config.model_config, device, model


def provide(path, **names):
    parent = sys.modules[__name__]
    for part in path.split("."):
        name = f"{parent.__name__}.{part}"
        setattr(parent, part, sys.modules.setdefault(name, types.ModuleType(name)))
        parent = sys.modules[name]
    vars(parent).update(names)


provide("config", set_current_vllm_config=contextlib.nullcontext)
provide(
    "distributed.weight_transfer.base",
    WeightTransferEngine=TransferEngine,
    WeightTransferInitInfo=object,
    WeightTransferUpdateInfo=object,
)
provide("distributed.weight_transfer.factory", WeightTransferEngineFactory=Factory)
provide("distributed.weight_transfer.nccl_common", trainer_init=None)
provide("distributed.weight_transfer.packed_tensor", packed_nccl_broadcast_producer=None)
provide(
    "model_executor.model_loader.checkpoint_weight_patch",
    CheckpointWeightPatch=Patch,
    load_checkpoint_weight_patches=load_patches,
)
provide(
    "model_executor.model_loader.reload", start_reload=start_reload, finish_reload=finish_reload
)
provide("model_executor.model_loader.weight_utils", finalize_model_weights=lambda model: None)
provide("sampling_params", StructuredOutputsParams=None)
provide("utils.network_utils", get_ip=None, get_open_port=None)
