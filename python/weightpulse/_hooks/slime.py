"""The private names of slime and miles. Each place lies within the package's Megatron backend."""

NEEDED = {
    "actor": ["UpdateWeightFromDistributed"],
    "actor:MegatronTrainRayActor": ["_switch_model"],
    "megatron_to_hf": ["convert_to_hf"],
    "update_weight.common": ["all_gather_param", "named_params_and_buffers"],
}
# The actor sets this in its `init`, where no check can see it.
LATER = ["_active_model_tag"]
