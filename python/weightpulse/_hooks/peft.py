"""The private names of PEFT."""

from weightpulse._hooks.check import require

NEEDED = {
    "peft.tuners.tuners_utils:BaseTuner": ["_check_merge_allowed"],
}

require(NEEDED)
