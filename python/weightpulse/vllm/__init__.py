"""vLLM: a plug-in for servers that start with WEIGHTPULSE_WORKER set, and its callers.

Importing this needs no vLLM, so a trainer can use the client alone.
"""

import os
from typing import TYPE_CHECKING, Any

from weightpulse._servers.client import Client, ServerUpdate
from weightpulse._servers.settings import VARIABLE
from weightpulse.vllm._extension import WorkerExtension

if TYPE_CHECKING:
    from weightpulse.vllm._trainer import TrainerInitInfo

__all__ = ["Client", "ServerUpdate", "TrainerInitInfo", "WorkerExtension"]


def __getattr__(name: str) -> Any:
    """Import TrainerInitInfo on demand: it needs vLLM, and registers the trainer's backend."""
    if name != "TrainerInitInfo":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from weightpulse.vllm._trainer import TrainerInitInfo

    return TrainerInitInfo


def _register() -> None:
    """vLLM calls this entry point in each of its processes."""
    if VARIABLE in os.environ:
        from weightpulse.vllm._plugin import register

        register()


class _EndpointPlugin:
    """vLLM makes this entry point in each API process, if VLLM_PLUGINS names it."""

    name, required_tasks = "weightpulse", None

    def attach_router(self, app: Any) -> None:
        if VARIABLE in os.environ:
            from weightpulse.vllm._host import add_routes

            self._routes = add_routes(app)

    async def init_state(self, engine: Any, state: Any, arguments: Any) -> None:
        if VARIABLE in os.environ:
            from weightpulse.vllm._host import host_of, name_versions_in_replies

            self._routes.host = await host_of(engine, arguments.port)
            name_versions_in_replies(state)
