"""The private names of verl."""

from weightpulse._hooks.check import require

NEEDED = {
    "verl.workers.engine.spec": ["derive_dtensor_placement"],
}
OPTIONAL = ["_qat_enabled"]

require(NEEDED)
