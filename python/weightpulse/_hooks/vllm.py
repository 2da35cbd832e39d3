"""The private names of vLLM."""

from weightpulse._hooks.check import require

NEEDED = {
    "vllm.distributed.weight_transfer.base:ModuleSource": ["_module"],
    "vllm.distributed.weight_transfer.factory:WeightTransferEngineFactory": ["_registry"],
    "vllm.model_executor.model_loader.reload.lifecycle": ["_weight_update_active"],
}
OPTIONAL = [
    "_already_called_process_weights_after_loading",
    "_ckpt_modules",
    "_connectors",
    "_skip_layerwise_reload",
]

require(NEEDED)
