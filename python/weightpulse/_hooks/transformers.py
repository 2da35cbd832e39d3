"""The private names of transformers and accelerate."""

from weightpulse._hooks.check import require

NEEDED = {
    "transformers.modeling_utils": ["is_deepspeed_zero3_enabled"],
    "transformers.modeling_utils:PreTrainedModel": [
        "_auto_class",
        "_from_config",
        "_keep_in_fp32_modules",
        "_keys_to_ignore_on_save",
        "_tied_weights_keys",
    ],
}
OPTIONAL = ["_hf_hook", "_name_or_path", "_keep_in_fp32_modules_strict"]

require(NEEDED)
