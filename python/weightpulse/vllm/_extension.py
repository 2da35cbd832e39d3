"""Methods for vLLM to mix into its workers."""

import json
from collections.abc import Callable
from typing import Any


class WorkerExtension:
    """Name it in --worker-extension-cls, or inherit from it if that slot is taken.

    Both methods take the JSON of {"settings": keywords of EngineSubscriber, "sequence": a number,
    "complete": a boolean}. A fault comes back as {"kind", "error"}, so that every worker answers.
    """

    def weightpulse_fetch(self: Any, order: str) -> dict[str, Any]:
        """Download in the background. Call it again until it says {"ready": true}."""

        def fetch(settings: dict[str, Any], sequence: int, complete: bool = False) -> bool:
            from weightpulse.vllm._loader import Loader

            loader = getattr(self, "_weightpulse_loader", None)
            if loader is None or loader.settings != settings:
                loader = self._weightpulse_loader = Loader(
                    settings, self.get_model(), self.vllm_config.model_config
                )
            return bool(loader.fetch(sequence, complete, wait=False))

        return _answer(fetch, order)

    def weightpulse_commit(self: Any, order: str) -> dict[str, Any]:
        """Write what was fetched. Pause generation first, and reset the prefix cache afterwards."""

        def commit(sequence: int, **_: object) -> bool:
            from vllm.config import set_current_vllm_config

            with set_current_vllm_config(self.vllm_config):
                self._weightpulse_loader.commit(
                    sequence,
                    self.device,
                    lambda tensors: self.reload_weights(weights_iterator=tensors),
                )
            self.model_runner.on_target_weights_replaced()
            return True

        return _answer(commit, order)


def _answer(method: Callable[..., bool], order: str) -> dict[str, Any]:
    try:
        return {"ready": method(**json.loads(order))}
    except Exception as error:
        return {"kind": type(error).__name__, "error": str(error) or repr(error)}
