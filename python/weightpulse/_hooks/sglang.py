"""The private names of SGLang."""

from weightpulse._hooks.check import require

NEEDED = {
    "sglang.srt.managers.scheduler_components.weight_updater:SchedulerWeightUpdaterManager": [
        "_weight_update_error"
    ],
    "sglang.srt.managers.scheduler:Scheduler": ["_add_request_to_queue"],
    "sglang.srt.model_loader.loader": ["_initialize_model", "_modules_with_quant_method"],
}
OPTIONAL = ["_direct_weight_update_error", "_wait_and_warmup"]

require(NEEDED)
