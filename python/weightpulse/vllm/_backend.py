"""The workers' side of the weight-transfer backend "weightpulse".

It has nothing to do, since the plug-in hands each update to the server's updater.
"""

from typing import Any

from vllm.distributed.weight_transfer import base

from weightpulse._errors import InvalidArgument


class TransferEngine(base.WeightTransferEngine):  # type: ignore[misc]
    init_info_cls = base.WeightTransferInitInfo
    update_info_cls = base.WeightTransferUpdateInfo
    supports_draft_weight_update = False

    def init_transfer_engine(self, init_info: Any) -> None:
        """The operator's settings name the stream."""

    def start_weight_update(self) -> None:
        """Changes must bypass vLLM's reload."""

    def update_weights(self, update_info: Any) -> None:
        self.receive_weights(update_info)

    def receive_weights(self, update_info: Any) -> None:
        raise InvalidArgument("weightpulse updates a server or an AsyncLLM, and not an LLM")

    def finish_weight_update(self) -> None:
        """The updater has finished by now."""

    def shutdown(self) -> None:
        """The updater lives as long as the server."""
