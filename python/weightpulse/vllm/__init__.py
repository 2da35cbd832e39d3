"""vLLM: a worker extension, both sides of a weight-transfer plug-in, and a client.

Importing this needs no vLLM, so a trainer can use the client alone.
"""

from typing import TYPE_CHECKING, Any

from weightpulse._servers.client import Client, ServerUpdate
from weightpulse.vllm._extension import WorkerExtension

if TYPE_CHECKING:
    from weightpulse.vllm._trainer import TrainerInitInfo

__all__ = ["Client", "ServerUpdate", "TrainerInitInfo", "WorkerExtension"]


def __getattr__(name: str) -> Any:
    """Import TrainerInitInfo on demand: it needs vLLM, and registers the trainer's backend."""
    if name != "TrainerInitInfo":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from weightpulse.vllm._trainer import TrainerInitInfo

    return TrainerInitInfo


def _register() -> None:
    """vLLM calls this entry point in each of its processes, perhaps more than once."""
    from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
    from vllm.v1.engine.core_client import DPLBAsyncMPClient

    if "weightpulse" in WeightTransferEngineFactory._registry:
        return
    WeightTransferEngineFactory.register_engine(
        "weightpulse", "weightpulse.vllm._plugin", "TransferEngine"
    )
    _record_blueprints()
    _record_adapters()
    stock = DPLBAsyncMPClient.collective_rpc_async

    async def ask_all(client: Any, method: Any, *arguments: Any, **keywords: Any) -> Any:
        """With data parallelism, vLLM would pass on the replies of its first engine alone."""
        if method not in ("weightpulse_fetch", "weightpulse_commit") or keywords:
            return await stock(client, method, *arguments, **keywords)
        engines = await client.call_utility_all_async("collective_rpc", method, *arguments)
        return [reply for replies in engines for reply in replies]

    DPLBAsyncMPClient.collective_rpc_async = ask_all


def _record_adapters() -> None:
    """A worker knows its LoRA adapters only by number, so have it remember their names."""
    from vllm.lora.worker_manager import WorkerLoRAManager

    stock = WorkerLoRAManager._load_adapter

    def record(manager: Any, request: Any) -> Any:
        adapter = stock(manager, request)
        if getattr(request, "_lora_tensors", None) is None:
            vars(manager).setdefault("_weightpulse_requests", {})[request.lora_name] = request
        return adapter

    WorkerLoRAManager._load_adapter = record


def _record_blueprints() -> None:
    """Have vLLM record each model as it builds it, on a server that weightpulse can update."""
    from vllm.config import get_current_vllm_config
    from vllm.model_executor.model_loader import utils

    stock = utils.record_metadata_for_reloading

    def record(model: Any) -> None:
        stock(model)
        config = get_current_vllm_config()
        if config.parallel_config.worker_extension_cls or config.weight_transfer_config:
            from weightpulse._tracing.blueprint import Blueprint

            Blueprint.record(model, ("vllm.model_executor.", "vllm.models."))

    utils.record_metadata_for_reloading = record
