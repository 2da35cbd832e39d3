"""vLLM: a worker extension, a weight-transfer plug-in, and the client that drives either.

Importing this needs no vLLM, so a trainer can use the client alone.
"""

from weightpulse.vllm._client import Client
from weightpulse.vllm._extension import WorkerExtension

__all__ = ["Client", "WorkerExtension"]


def _register() -> None:
    """vLLM calls this entry point in each of its processes, perhaps more than once."""
    from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory

    if "weightpulse" not in WeightTransferEngineFactory._registry:
        WeightTransferEngineFactory.register_engine(
            "weightpulse", "weightpulse.vllm._plugin", "TransferEngine"
        )
