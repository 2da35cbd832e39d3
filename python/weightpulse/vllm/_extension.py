"""Methods for vLLM to mix into its workers."""

from typing import Any


class WorkerExtension:
    """Name it in --worker-extension-cls, or inherit from it if that slot is taken.

    Both methods take the JSON of {"settings": keywords of PlacedSubscriber, "sequence": a number,
    "complete": a boolean}. A "step" or a "tag" may take the place of "sequence". A fault comes back
    as {"kind", "error"}, so that every worker answers.
    """

    def weightpulse_fetch(self: Any, order: str) -> dict[str, Any]:
        """Download and prove in the background. Call it again until it says {"ready": true}."""
        return _answer(self, "fetch", order)

    def weightpulse_commit(self: Any, order: str) -> dict[str, Any]:
        """Write what was fetched. Pause generation first, and reset the prefix cache."""
        return _answer(self, "commit", order)


def _answer(worker: Any, method: str, order: str) -> dict[str, Any]:
    try:
        if "_weightpulse_agent" not in vars(worker):
            from weightpulse.vllm._agent import VllmAgent

            worker._weightpulse_agent = VllmAgent(worker)
    except (AttributeError, ImportError) as error:
        return {"kind": "UnsupportedFormat", "error": f"this vLLM lacks a hook: {error}"}
    return worker._weightpulse_agent.answer(method, order)  # type: ignore[no-any-return]
