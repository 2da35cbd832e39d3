"""PEFT models: the adapter alone, or the model with it merged in."""

import copy
import sys
import warnings
from typing import Any

import torch

from weightpulse._errors import InvalidArgument
from weightpulse._modules.live import local_if_whole, unwrapped, walk
from weightpulse._tensors.borrowed import is_distributed
from weightpulse._tracing.saving import Untraceable, trace
from weightpulse._tracing.views import Tensors, Views


def adapted_layers(model: Any) -> dict[str, Any]:
    """Return the outermost modules that PEFT has wrapped, by prefix."""
    if "peft" not in sys.modules:
        return {}
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    from weightpulse._hooks import peft as _checked  # noqa: F401

    layers: dict[str, Any] = {}
    for prefix, module in walk(model):
        is_inner = bool(layers) and prefix.startswith(next(reversed(layers)))
        if isinstance(module, (BaseTunerLayer, AuxiliaryTrainingWrapper)) and not is_inner:
            layers[prefix] = module
    return layers


def within_adapter(module: Any) -> Any:
    """Return the layer that PEFT has wrapped, or else `module` itself."""
    while (
        inner := getattr(module, "base_layer", getattr(module, "original_module", None))
    ) is not None:
        module = inner
    return module


def _is_peft_model(model: Any) -> bool:
    return "peft" in sys.modules and isinstance(model, sys.modules["peft"].PeftModel)


def has_adapter(model: Any) -> bool:
    return _is_peft_model(model) or bool(adapted_layers(model))


def base_of(model: Any) -> Any:
    return unwrapped(model.get_base_model()) if _is_peft_model(model) else model


def _active(model: Any) -> str:
    if not has_adapter(model) or not hasattr(model, "peft_config"):
        raise InvalidArgument('peft="adapter" needs a model with a PEFT adapter')
    active = getattr(model, "active_adapters", model.peft_config)
    names = list(active() if callable(active) else active)
    if len(names) != 1:
        raise InvalidArgument(f'the adapters {names} are active; choose one, or peft="merged"')
    if model.peft_config[names[0]].is_prompt_learning:
        raise Untraceable("prompt learning saves other tensors than the model holds")
    return str(names[0])


def adapter_views(model: Any, tensors: Tensors) -> Views:
    name, prefix = _active(model), "" if _is_peft_model(model) else "base_model.model."

    def convert(given: Tensors) -> Tensors:
        saved = sys.modules["peft"].get_peft_model_state_dict(model, given, name)
        return {prefix + key: tensor for key, tensor in saved.items()}

    return trace(tensors, convert)


def save_adapter_config(model: Any, folder: str) -> None:
    config, kind = copy.deepcopy(model.peft_config[_active(model)]), type(base_of(model))
    start = str(getattr(config, "init_lora_weights", ""))
    if start.lower().startswith(("corda", "loftq", "lora_ga", "olora", "pissa")):
        raise InvalidArgument(
            f'init_lora_weights="{start}" has changed the base model, so the adapter alone would '
            'give workers another policy; use peft="merged"'
        )
    config.inference_mode = True
    mapping = {
        "base_model_class": kind.__name__.removeprefix("FSDP"),
        "parent_library": kind.__module__,
    }
    config.save_pretrained(folder, auto_mapping_dict=None if config.task_type else mapping)


class Merger:
    """Gives the model's tensors with the adapter merged in, copying one layer at a time."""

    def __init__(self, model: Any) -> None:
        if any(each.is_prompt_learning for each in getattr(model, "peft_config", {}).values()):
            raise Untraceable("prompt learning cannot be merged into weights")
        base = base_of(model)
        self._prefix = next(prefix for prefix, module in walk(model) if module is base)
        self._base, self._layers = base, adapted_layers(base)
        self._meta_tensors: Tensors = {}
        self._owners: dict[str, str] = {}
        self._last: Tensors = {}
        try:
            if _is_peft_model(model):
                model.base_model._check_merge_allowed()
            for prefix in self._layers:
                for name, tensor in self._merge(prefix).items():
                    self._meta_tensors[name] = torch.empty(
                        tensor.shape, dtype=tensor.dtype, device="meta"
                    )
                    self._owners[name] = prefix
        except (NotImplementedError, ValueError) as error:
            raise InvalidArgument(
                f'this adapter cannot be merged, so use peft="adapter": {error}'
            ) from error

    def merged_tensors(self, tensors: Tensors) -> Tensors:
        """Return the merged model's tensors. A meta tensor stands for each that `get` computes."""
        # A layer may have been replaced since the last call.
        self._layers = adapted_layers(self._base)
        inner = tuple(self._prefix + prefix for prefix in self._layers)
        own = {
            name.removeprefix(self._prefix): t
            for name, t in tensors.items()
            if not name.startswith(inner)
        }
        return own | self._meta_tensors

    def computes(self, name: str) -> bool:
        return name in self._owners

    def get(self, name: str) -> torch.Tensor:
        if name not in self._last:
            self.forget()
            self._last = self._merge(self._owners[name])
        return self._last[name]

    def forget(self) -> None:
        self._last = {}

    def _merge(self, prefix: str) -> Tensors:
        layer = self._layers[prefix]
        base = layer.get_base_layer() if hasattr(layer, "base_layer") else layer
        weight = getattr(base, "weight", None)
        if hasattr(base, "qweight") or (
            weight is not None
            and (
                not weight.is_floating_point()
                or weight.element_size() == 1
                or hasattr(weight, "quant_state")
            )
        ):
            raise NotImplementedError(f'"{prefix[:-1]}" is quantised')
        device = next(layer.parameters()).device.type
        with torch.no_grad(), torch.autocast(device, enabled=False), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            layer = _copy_of(layer, set(base.parameters()))
            if hasattr(type(layer), "unload_and_optionally_merge_module"):
                merged = layer.unload_and_optionally_merge_module(True, False, None)
            else:
                layer.merge()
                merged = layer.get_base_layer()
        if adapted_layers(merged):
            raise NotImplementedError(f'"{prefix[:-1]}" has adapters within adapters')
        return {prefix + name: local_if_whole(t) for name, t in merged.state_dict().items()}


def _copy_of(module: Any, sharded: set[torch.Tensor]) -> Any:
    """Copy a module without its hooks or gradients.

    Only the tensors in `sharded` stay sharded. The adapter's are small, and are replicated.
    """

    def copied(tensor: Any) -> Any:
        made = tensor.detach()
        if is_distributed(made) and tensor not in sharded:
            from torch.distributed.tensor import Replicate

            made = made.redistribute(placements=[Replicate()] * made.device_mesh.ndim)
        return made.clone()

    module = unwrapped(module)
    made = object.__new__(type(module))
    for name, value in vars(module).items():
        is_container = isinstance(value, (dict, list, set))
        vars(made)[name] = (
            {} if name.endswith("_hooks") else copy.copy(value) if is_container else value
        )
    for name, tensor in module._parameters.items():
        if tensor is not None:
            made._parameters[name] = torch.nn.Parameter(copied(tensor), requires_grad=False)
    for name, tensor in module._buffers.items():
        if tensor is not None:
            made._buffers[name] = copied(tensor)
    for name, child in module._modules.items():
        if child is not None:
            made._modules[name] = _copy_of(child, sharded)
    return made
