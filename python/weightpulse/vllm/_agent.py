"""How vLLM reloads, sleeps and recovers."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from vllm.config import set_current_vllm_config
from vllm.device_allocator import get_mem_allocator_instance
from vllm.distributed import kv_transfer
from vllm.model_executor.model_loader.reload import layerwise

from weightpulse._engines.draft import DRAFT_PREFIX
from weightpulse._engines.model import NamedTensors, PlacedModel
from weightpulse._errors import Conflict, InvalidArgument
from weightpulse._servers.agent import Agent
from weightpulse.vllm._connectors import check_can_be_cleared
from weightpulse.vllm._model import VllmModel


class VllmAgent(Agent, VllmModel):
    def __init__(self, worker: Any) -> None:
        self._worker, self._config = worker, worker.vllm_config
        is_dummy = self._config.load_config.load_format == "dummy"
        model = self._config.model_config
        super().__init__(worker.get_model(), None if is_dummy else model.model, model.hf_config)
        self.is_offloaded = self._offloads()
        self.dtype, self.has_graphs = model.dtype, not model.enforce_eager
        if (module := self._draft_module()) is not None:
            own, draft = self._config.speculative_config.draft_model_config, VllmModel(module)
            draft.dtype, draft.has_graphs = own.dtype, self.has_graphs
            draft.prefix = "" if own.model == model.model else DRAFT_PREFIX
            self.drafts = [draft]
        # Layers are built on another thread, and vLLM has one current config for the process.
        self._configured = set_current_vllm_config(self._config)
        self._configured.__enter__()
        self._is_asleep = False
        worker.sleep = functools.partial(self._sleep, worker.sleep)
        worker.wake_up = functools.partial(self._wake_up, worker.wake_up)

    def check(self) -> None:
        parallel = self._config.parallel_config
        if parallel.enable_eplb:
            raise InvalidArgument("expert load balancing moves weights about; start without it")
        has_own_servers = parallel.data_parallel_external_lb or parallel.data_parallel_hybrid_lb
        if has_own_servers and self._config.model_config.is_moe:
            raise InvalidArgument(
                "the ranks of this MoE model belong to several servers, which no one updater "
                "reaches; start it with vLLM's internal load balancing"
            )
        if self._is_asleep or (self._may_unmap() and self._is_unmapped()):
            raise Conflict("the server is asleep; wake it up first")
        if kv_transfer.has_kv_transfer_group():
            check_can_be_cleared(kv_transfer.get_kv_transfer_group())

    def adapter(self, name: str) -> tuple[PlacedModel, Path]:
        from weightpulse.vllm._adapter import LoraAdapter

        adapter = LoraAdapter(self._worker.model_runner, name, self.on_engine_thread)
        return adapter, adapter.folder

    def load_all(self, tensors: NamedTensors) -> None:
        self._worker.reload_weights(weights_iterator=tensors)

    def recover(self) -> None:
        for layer in self.module.modules():
            layerwise.get_layerwise_info(layer).reset()

    def finish(self) -> None:
        super().finish()
        self._worker.model_runner.on_target_weights_replaced()

    def _offloads(self) -> bool:
        from vllm.model_executor.model_loader.reload import direct

        return bool(direct.direct_reload_refusal(self._config) == "weight offloading")

    def _draft_module(self) -> Any:
        return self._worker.get_draft_model()

    def _may_unmap(self) -> bool:
        return bool(
            self._config.model_config.enable_sleep_mode and self._worker.device.type != "cpu"
        )

    @staticmethod
    def _is_unmapped() -> bool:
        allocations = get_mem_allocator_instance().pointer_to_data.values()
        return any(each.is_asleep and each.tag == "weights" for each in allocations)

    def _sleep(self, sleep: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
        self._is_asleep = True
        self.lend_memory(True)
        sleep(*arguments, **keywords)

    def _wake_up(self, wake_up: Callable[..., None], tags: list[str] | None = None) -> None:
        wake_up(tags)
        if tags is None or "weights" in tags:
            self._is_asleep = False
            self.lend_memory(False)
