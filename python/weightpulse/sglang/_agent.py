"""How SGLang loads, and when it may not."""

from collections.abc import Iterable
from typing import Any

import torch
from sglang.srt.model_loader import loader
from sglang.srt.model_loader.utils import set_default_torch_dtype
from sglang.srt.runtime_context import get_exec, get_model, get_parallel

from weightpulse._engines.agent import Agent, Reply
from weightpulse._engines.model import NamedTensors
from weightpulse._errors import Conflict, InvalidArgument, IoError


class SglangAgent(Agent):
    def __init__(self, manager: Any) -> None:
        self._manager, self._runner = manager, manager.tp_worker.model_runner
        self._refusal = manager._weight_update_error
        config, offload = self._runner.model_config, get_exec().offload
        is_dummy = get_model().load_format == "dummy"
        super().__init__(
            self._runner.model, None if is_dummy else config.model_path, config.hf_config
        )
        self.is_offloaded = offload.cpu_offload_gb > 0 or offload.offload_group_size > 0
        self.is_converted = config.quantization is not None

    def check(self) -> None:
        if get_exec().moe.enable_eplb:
            raise InvalidArgument("expert load balancing moves weights about; start without it")
        # A stage passes a request on only once it has dealt with it, so stages cannot meet.
        if get_parallel().pp_size > 1:
            raise InvalidArgument("with pipeline parallelism, reload a synced folder instead")
        if refusal := self._refusal("weightpulse"):
            raise InvalidArgument(refusal)
        if "weights" in self._manager.offload_tags:
            raise Conflict("the server has released its weights; resume them first")

    def facts(self) -> Reply:
        return {"has_external_cache": self._manager.scheduler.enable_hicache_storage}

    def load_some(self, tensors: NamedTensors) -> None:
        with set_default_torch_dtype(self._runner.model_config.dtype):
            super().load_some(tensors)

    def load_all(self, tensors: NamedTensors) -> None:
        self._runner.weight_updater.begin_weight_update()
        with set_default_torch_dtype(self._runner.model_config.dtype):
            device = torch.device(self._runner.device)
            loader.DefaultModelLoader.load_weights_only(self.module, tensors, device)
            if error := self._runner.weight_updater.end_weight_update(run_post_load=False):
                raise IoError(error)

    def post_processors(self) -> Iterable[tuple[Any, Any]]:
        return loader._modules_with_quant_method(self.module)  # type: ignore[no-any-return]
