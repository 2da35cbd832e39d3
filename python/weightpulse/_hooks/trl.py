"""The private names of TRL."""

from weightpulse._hooks.check import require

NEEDED = {
    "trl.generation.vllm_client:VLLMClient": ["init_communicator"],
    "trl.generation.vllm_generation:VLLMGeneration": ["_iter_named_params"],
}
OPTIONAL = ["_init_lora_sync", "_streaming_iter", "_sync_weight_merged"]

require(NEEDED)
