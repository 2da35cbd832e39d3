"""vLLM: a worker extension, a weight-transfer plug-in, and the client that drives either.

Importing this needs no vLLM, so a trainer can use the client alone.
"""

from typing import Any

from weightpulse._engines.client import Client, ServerUpdate
from weightpulse.vllm._extension import WorkerExtension

__all__ = ["Client", "ServerUpdate", "WorkerExtension"]


def _register() -> None:
    """vLLM calls this entry point in each of its processes, perhaps more than once."""
    from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
    from vllm.v1.engine.core_client import DPLBAsyncMPClient

    if "weightpulse" in WeightTransferEngineFactory._registry:
        return
    WeightTransferEngineFactory.register_engine(
        "weightpulse", "weightpulse.vllm._plugin", "TransferEngine"
    )
    stock = DPLBAsyncMPClient.collective_rpc_async

    async def ask_all(client: Any, method: Any, *arguments: Any, **keywords: Any) -> Any:
        """With data parallelism, vLLM would pass on the replies of its first engine alone."""
        if method not in ("weightpulse_fetch", "weightpulse_commit") or keywords:
            return await stock(client, method, *arguments, **keywords)
        engines = await client.call_utility_all_async("collective_rpc", method, *arguments)
        return [reply for replies in engines for reply in replies]

    DPLBAsyncMPClient.collective_rpc_async = ask_all
