"""SGLang: a plug-in for servers that start with WEIGHTPULSE_WORKER set, and its client.

Importing this needs no SGLang, so a trainer can use the client alone.
"""

import os

from weightpulse._servers.client import Client, ServerUpdate
from weightpulse._servers.settings import VARIABLE

__all__ = ["Client", "ServerUpdate"]


def _register() -> None:
    """SGLang calls this entry point in each of its processes."""
    if VARIABLE not in os.environ:
        return
    try:
        from weightpulse.sglang._plugin import register

        register()
    except Exception as error:
        # SGLang would only log an exception, and serve without the plug-in.
        raise SystemExit(f"weightpulse: {error}") from error
