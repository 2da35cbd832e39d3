"""The methods by which the updater reaches vLLM's workers."""

from typing import Any

from weightpulse._servers.replies import error_reply


class WorkerExtension:
    """The plug-in gives each worker these methods, so --worker-extension-cls need not name it.

    Only the server's updater calls them. A fault comes back as {"kind", "error"}, so that every
    worker answers.
    """

    def weightpulse_check(self: Any, order: str) -> dict[str, Any]:
        """Say whether this engine can be updated."""
        return _answer(self, "check", order)

    def weightpulse_fetch(self: Any, order: str) -> dict[str, Any]:
        """Start or poll a download or a proof, which runs in the background."""
        return _answer(self, "fetch", order)

    def weightpulse_commit(self: Any, order: str) -> dict[str, Any]:
        """Write what was fetched."""
        return _answer(self, "commit", order)


def _answer(worker: Any, method: str, order: str) -> dict[str, Any]:
    try:
        if "_weightpulse_agent" not in vars(worker):
            from weightpulse._hooks.vllm import IS_0_24

            if IS_0_24:
                from weightpulse.vllm._v0_24 import OlderAgent as Agent
            else:
                from weightpulse.vllm._agent import VllmAgent as Agent  # type: ignore[assignment]

            worker._weightpulse_agent = Agent(worker)
    except Exception as error:
        return error_reply(error)
    return worker._weightpulse_agent.answer(method, order)  # type: ignore[no-any-return]
