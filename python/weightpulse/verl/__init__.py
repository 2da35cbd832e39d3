"""verl: the checkpoint engine "weightpulse", which importing this registers, and its manager.

Run with verl 0.9.1.
"""

from weightpulse._hooks import verl as _checked  # noqa: F401
from weightpulse.verl._manager import Manager

__all__ = ["Manager"]
