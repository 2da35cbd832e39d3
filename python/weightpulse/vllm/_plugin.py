"""The backend that --weight-transfer-config '{"backend": "weightpulse"}' picks."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from vllm.distributed.weight_transfer import base
from vllm.model_executor.model_loader import reload

from weightpulse._errors import InvalidArgument
from weightpulse.vllm._loader import Loader


@dataclass
class InitInfo(base.WeightTransferInitInfo):  # type: ignore[misc]
    settings: dict[str, Any]
    sequence: int
    complete: bool = False


@dataclass
class UpdateInfo(base.WeightTransferUpdateInfo):  # type: ignore[misc]
    sequence: int


class TransferEngine(base.WeightTransferEngine):  # type: ignore[misc]
    """Only initialising needs no pause, so that is repeated to download each version."""

    init_info_cls = InitInfo
    update_info_cls = UpdateInfo
    supports_draft_weight_update = False
    _loader: Loader | None = None

    def init_transfer_engine(self, init_info: InitInfo) -> None:
        if self._loader is None or self._loader.settings != init_info.settings:
            self._loader = Loader(init_info.settings, self.model, self.model_config)
        self._loader.fetch(init_info.sequence, init_info.complete, wait=True)

    def start_weight_update(self) -> None:
        """Patches must stay outside vLLM's reload, so that starts only where it is needed."""

    def receive_weights(self, update_info: UpdateInfo) -> None:
        if self._loader is None:
            raise InvalidArgument("call init_weight_transfer_engine first")
        self._loader.commit(update_info.sequence, self.device, self._reload)

    def finish_weight_update(self) -> None:
        """`receive_weights` leaves nothing to do."""

    def shutdown(self) -> None:
        self._loader = None

    @torch.no_grad()
    def _reload(self, tensors: Iterator[tuple[str, torch.Tensor]]) -> None:
        reload.start_reload(self.model)
        self.model.load_weights(tensors)
        reload.finish_reload(self.model, self.model_config, self.device)
