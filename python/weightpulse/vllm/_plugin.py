"""Installs the updater's parts in vLLM's workers and engine cores."""

import functools
import sys
from typing import Any

from vllm import __version__, envs
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.lora.worker_manager import WorkerLoRAManager
from vllm.model_executor.model_loader import utils
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.core import DPEngineCoreProc, EngineCore, EngineCoreProc
from vllm.v1.worker.worker_base import WorkerWrapperBase

from weightpulse._hooks.check import wrap
from weightpulse._servers.settings import starts_with_a_target
from weightpulse._servers.stepper import refuse_to_serve
from weightpulse.vllm._extension import WorkerExtension

_UPDATE_WEIGHTS = AsyncLLM.update_weights


def register() -> None:
    if starts_with_a_target():
        if envs.VLLM_PLUGINS is None or envs.VLLM_USE_RUST_FRONTEND:
            refuse_to_serve()
        wrap(EngineCore, "add_request", _add_request)
    WeightTransferEngineFactory.register_engine(
        "weightpulse", "weightpulse.vllm._backend", "TransferEngine"
    )
    wrap(utils, "record_metadata_for_reloading", _record_blueprint)
    wrap(WorkerLoRAManager, "_load_adapter", _record_adapter)
    AsyncLLM.update_weights = _update_weights
    for kind in (EngineCoreProc, DPEngineCoreProc):
        wrap(kind, "run_busy_loop", _run_with_stepper)
    server = sys.modules.get("vllm.entrypoints.openai.api_server")
    if server and __version__.startswith("0.24."):
        from weightpulse.vllm._v0_24 import with_updater

        wrap(server, "lifespan", with_updater)
    # On the wrapper, these cannot clash with an extension that inherits them.
    for name in ("weightpulse_check", "weightpulse_fetch", "weightpulse_commit"):
        setattr(WorkerWrapperBase, name, functools.partialmethod(_ask_worker, name))


def _ask_worker(wrapper: Any, name: str, order: str) -> Any:
    return getattr(WorkerExtension, name)(wrapper.worker, order)


def _run_with_stepper(stock: Any, core: Any) -> Any:
    from weightpulse._hooks.vllm import IS_0_24
    from weightpulse.vllm._stepper import LockstepStepper, VllmStepper

    kinds = VllmStepper, LockstepStepper
    if IS_0_24:
        from weightpulse.vllm._v0_24 import OlderLockstepStepper, OlderStepper

        kinds = OlderStepper, OlderLockstepStepper
    core.weightpulse_stepper = kinds[isinstance(core, DPEngineCoreProc)](core)
    return stock(core)


def _add_request(stock: Any, core: Any, *arguments: Any) -> Any:
    if not hasattr(core, "weightpulse_stepper"):
        refuse_to_serve()
    core.weightpulse_stepper.check_may_serve()
    return stock(core, *arguments)


async def _update_weights(engine: Any, request: Any) -> None:
    """Under the backend "weightpulse", vLLM's call for weights is a call to the updater."""
    config = engine.vllm_config.weight_transfer_config
    if config is None or config.backend != "weightpulse":
        await _UPDATE_WEIGHTS(engine, request)
        return
    from weightpulse.vllm._host import call_updater

    await call_updater(engine, request.update_info)


def _record_adapter(stock: Any, manager: Any, request: Any) -> Any:
    """A worker knows its LoRA adapters only by number, so have it remember their names."""
    adapter = stock(manager, request)
    if getattr(request, "_lora_tensors", None) is None:
        vars(manager).setdefault("_weightpulse_requests", {})[request.lora_name] = request
    return adapter


def _record_blueprint(stock: Any, model: Any) -> None:
    from weightpulse._tracing.blueprint import Blueprint

    stock(model)
    Blueprint.record(model, ("vllm.model_executor.", "vllm.models."))
