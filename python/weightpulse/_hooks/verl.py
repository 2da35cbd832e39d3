"""The private names of verl."""

from weightpulse._hooks.check import require

NEEDED = {
    "verl.checkpoint_engine.base:CheckpointEngineManager": ["abort_replicas"],
    "verl.utils.fsdp_utils": ["normalize_peft_param_name"],
    "verl.utils.model": ["convert_weight_keys", "get_hf_auto_model_class"],
    "verl.workers.engine.spec": ["derive_dtensor_placement"],
}
OPTIONAL = ["_fsdp_wrapped_module", "_qat_enabled"]

require(NEEDED)
