"""Where vLLM 0.24, which verl pins, differs from the current release.

It has no endpoint plug-ins and no weight versions in its replies. What the updater cannot reach in
it is refused: draft models, adapters and KV connectors.
"""

import contextlib
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import torch

from weightpulse._engines.model import NamedTensors, PlacedModel, TracedModel
from weightpulse._errors import Conflict, InvalidArgument
from weightpulse._servers.replies import error_reply
from weightpulse._servers.stepper import Replies, Stepper
from weightpulse.vllm._agent import VllmAgent
from weightpulse.vllm._host import add_routes, host_of
from weightpulse.vllm._stepper import LockstepStepper, VllmStepper

_STEPS_BETWEEN_MEETINGS = 32


@contextlib.asynccontextmanager
async def with_updater(lifespan: Any, app: Any) -> AsyncIterator[None]:
    """Add the routes and start the updater before the app takes its first request."""
    routes = add_routes(app)
    routes.host = await host_of(app.state.engine_client, app.state.args.port)
    async with lifespan(app):
        yield


class OlderAgent(VllmAgent):
    def check(self) -> None:
        if self._config.speculative_config:
            raise _needs_a_newer_vllm("a server with speculative decoding")
        if self._config.kv_transfer_config:
            raise _needs_a_newer_vllm("a server with a KV connector")
        super().check()

    def adapter(self, name: str) -> tuple[PlacedModel, Path]:
        raise _needs_a_newer_vllm("a LoRA adapter")

    def load_some(self, module: torch.nn.Module, tensors: NamedTensors) -> None:
        TracedModel.load_some(self, module, tensors)

    def finish(self) -> None:
        """Only attention layers have hooks, which derive such things as MLA's absorbed weights."""
        from vllm.model_executor.layers import attention

        kinds = attention.Attention, attention.MLAAttention, attention.MMEncoderAttention
        for layer in self.module.modules():
            if isinstance(layer, kinds) and hasattr(layer, "process_weights_after_loading"):
                layer.process_weights_after_loading(self.dtype)

    def _offloads(self) -> bool:
        offload = self._config.offload_config
        return bool(offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size)

    def _draft_module(self) -> None:
        return None

    def _may_unmap(self) -> bool:
        """The allocator does not say what sleeps, so the stepper asks the executor."""
        return False


class OlderStepper(VllmStepper):
    def ask_ranks(self, method: str, request: str) -> Replies:
        if "weights" in self._core.model_executor.sleeping_tags:
            return [error_reply(Conflict("the server is asleep; wake it up first"))]
        return super().ask_ranks(method, request)

    def write(self, request: str, holds_kv: bool) -> Replies:
        return Stepper.write(self, request, holds_kv)

    def set_label(self, label: str) -> None:
        pass

    def _prefix_look_up(self) -> tuple[Any, str]:
        return self._scheduler.kv_cache_manager, "get_computed_blocks"

    def _takes_media(self) -> bool:
        return bool(self._core.vllm_config.model_config.is_multimodal_model)

    def _preempt(self, request: Any) -> None:
        self._scheduler._preempt_request(request, time.monotonic())
        self._scheduler.prev_step_scheduled_req_ids.discard(request.request_id)

    def _preprocess(self, stock: Any, request: Any) -> Any:
        request.cache_salt = self.salted(request.cache_salt)
        return stock(request)


class OlderLockstepStepper(OlderStepper, LockstepStepper):
    def _is_meeting(self, step: int) -> bool:
        return step % _STEPS_BETWEEN_MEETINGS == 0


def _needs_a_newer_vllm(what: str) -> InvalidArgument:
    return InvalidArgument(f"{what} cannot be updated in place on vLLM 0.24")
