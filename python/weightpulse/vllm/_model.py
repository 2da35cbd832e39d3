"""How vLLM loads and post-processes a model."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from vllm.model_executor import utils
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.model_loader import weight_utils
from vllm.model_executor.model_loader.reload import layerwise

from weightpulse._engines.model import NamedTensors, TracedModel, recorded_blueprint
from weightpulse._hooks import vllm as _checked  # noqa: F401
from weightpulse._hooks.check import replaced
from weightpulse._tracing.blueprint import Blueprint


class VllmModel(TracedModel):
    def blueprint(self) -> Blueprint:
        blueprint = recorded_blueprint(self.module)
        # A layer that is quantised as it is loaded would report its progress to the live layer.
        for parameter in blueprint.module.parameters():
            if hasattr(parameter, "weight_loader"):
                parameter.weight_loader = layerwise._get_original_loader(parameter)
        return blueprint

    def load_some(self, module: torch.nn.Module, tensors: NamedTensors) -> None:
        from vllm.model_executor.model_loader.reload import lifecycle

        # Otherwise some models insist on a whole checkpoint.
        with replaced(lifecycle, "_weight_update_active", True):
            super().load_some(module, tensors)

    def post_processors(self, module: torch.nn.Module) -> Iterator[tuple[Any, Any]]:
        for layer in module.modules():
            if isinstance(method := getattr(layer, "quant_method", None), QuantizeMethodBase):
                yield layer, method

    def post_process(self, layer: Any, method: Any) -> None:
        if shared_experts := getattr(layer, "shared_expert_online_loader", None):
            shared_experts.finalize(layer)
        super().post_process(layer, method)

    def finish(self) -> None:
        with utils.weights_already_processed() if self.omitted else contextlib.nullcontext():
            weight_utils.finalize_model_weights(self.module)
