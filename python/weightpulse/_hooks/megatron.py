"""The private names of Megatron Bridge."""

from weightpulse._hooks.check import require

NEEDED = {
    "megatron.bridge.models.conversion.auto_bridge:AutoBridge": ["_model_bridge"],
}

require(NEEDED)
