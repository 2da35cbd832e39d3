"""The private names of vLLM."""

from weightpulse._hooks.check import require

NEEDED = {
    "vllm.distributed.weight_transfer.base:ModuleSource": ["_module"],
    "vllm.distributed.weight_transfer.factory:WeightTransferEngineFactory": ["_registry"],
    "vllm.model_executor.model_loader.reload.layerwise": ["_get_original_loader"],
    "vllm.model_executor.model_loader.reload.lifecycle": ["_weight_update_active"],
}
OPTIONAL = ["_connectors"]

require(NEEDED)
