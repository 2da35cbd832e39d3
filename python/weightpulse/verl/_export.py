"""Takes the weights from verl's training engine, with none left out and none rounded early."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from verl.utils.device import get_device_id
from verl.utils.fsdp_utils import normalize_peft_param_name
from verl.utils.model import convert_weight_keys, get_hf_auto_model_class
from verl.workers.engine.spec import derive_dtensor_placement

from weightpulse import _core
from weightpulse._errors import InvalidArgument
from weightpulse._modules.casts import wide_patterns
from weightpulse._publish.plan import Gathered
from weightpulse.torch import Shard

Pairs = Iterator[tuple[str, Any]]


class Export:
    """Chooses among the exports of a training engine, for a publisher that applies `cast`."""

    def __init__(self, engine: Any, cast: _core.Cast, is_master: bool) -> None:
        self._engine, self._is_master = engine, is_master
        self._model = _model_of(engine)
        # The subclasses of other frameworks have exports of their own.
        is_fsdp = any(kind.__name__ == "FSDPEngine" for kind in type(engine).__mro__[:2])
        parts = dict(engine.module.named_modules()) if is_fsdp else {}
        has_adapter = any(hasattr(part, "peft_config") for part in parts.values())
        # FSDP's exports of shards and of a merged adapter round everything to BF16.
        may_round = (
            is_fsdp
            and cast.dtype == "bfloat16"
            and not cast.keep
            and not wide_patterns(self._model, "bfloat16")
        )
        self._undoes_rounding = has_adapter and not may_round
        self._sends_shards = (
            may_round
            and not has_adapter
            and not getattr(engine, "_qat_enabled", False)
            and not any(name.endswith(".experts") for name in parts)
        )

    def weights(self) -> Gathered:
        """This rank's part of the weights. Every rank must read it to its end."""
        if self._sends_shards:
            return Gathered(_shards_of(self._engine), self._model)
        pairs, adapter = self._engine.get_per_tensor_param()
        if adapter is not None:
            raise InvalidArgument(
                "verl exports the frozen base without its LoRA adapter; set lora.merge=True"
            )
        if self._undoes_rounding:
            pairs = _unrounded(pairs, self._engine.module)
        return Gathered((pair for pair in pairs if self._is_master), self._model)


def _model_of(engine: Any) -> torch.nn.Module | None:
    """The model that says which tensors stay float32. None if all that come as float32 must."""
    if isinstance(engine.module, torch.nn.Module):
        return engine.module
    # Megatron and TorchTitan hold lists of modules, whose names are not those of the export.
    if any(each.element_size() < 4 for part in engine.module for each in part.parameters()):
        return None
    config = engine.model_config
    with torch.device("meta"):
        return get_hf_auto_model_class(config.hf_config).from_config(  # type: ignore[no-any-return]
            config.hf_config, trust_remote_code=config.trust_remote_code
        )


def _shards_of(engine: Any) -> Pairs:
    for name, flat, spec in engine.get_per_tensor_param_shard()[0]:
        place = derive_dtensor_placement(spec)[0]
        if isinstance(place, int):
            yield name, flat.view(spec.full_shape)
        else:
            yield name, Shard(flat.view(place.local_shape), spec.full_shape, place.global_offset)


def _unrounded(merged: Pairs, module: Any) -> Pairs:
    """Gather each tensor again from the module, which is merged for as long as `merged` runs."""
    held: dict[str, Any] = {}
    for name, tensor in merged:
        if not held:
            inner = getattr(module, "_fsdp_wrapped_module", module)
            held = convert_weight_keys(normalize_peft_param_name(module.state_dict()), inner)
        if isinstance(held[name], DTensor) and held[name].dtype != tensor.dtype:
            # With one rank, the gathered tensor is the parameter, which verl is about to unmerge.
            tensor = held[name].to(get_device_id()).full_tensor().clone()
        yield name, tensor
