"""The backend that --weight-transfer-config '{"backend": "weightpulse"}' picks.

It gives the workers the extension's methods, since vLLM's routes for backends return nothing.
Those routes work too, but the workers do not serve during the download.
"""

import dataclasses
import json
import time
from typing import Any

import torch.distributed as dist
from vllm.distributed.weight_transfer import base
from vllm.v1.worker.gpu_worker import Worker

from weightpulse import _errors
from weightpulse.vllm._extension import WorkerExtension

# For a version to appear, while the workers stand still.
_WAIT_SECONDS = 2
_INITIALISE = Worker.init_weight_transfer_engine


def _initialise(worker: Any, init_info: dict[str, Any]) -> None:
    """vLLM does not tell a backend whose it is."""
    worker.weight_transfer_engine.worker = worker
    _INITIALISE(worker, init_info)


@dataclasses.dataclass
class InitInfo(base.WeightTransferInitInfo):  # type: ignore[misc]
    settings: dict[str, Any]
    sequence: int
    complete: bool = False
    digest: str = ""


@dataclasses.dataclass
class UpdateInfo(base.WeightTransferUpdateInfo):  # type: ignore[misc]
    sequence: int


class TransferEngine(base.WeightTransferEngine):  # type: ignore[misc]
    """Only initialising needs no pause, so that is repeated to download each version."""

    init_info_cls = InitInfo
    update_info_cls = UpdateInfo
    supports_draft_weight_update = False
    worker: Any = None
    _order: dict[str, Any] | None = None

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        if Worker.init_weight_transfer_engine is _INITIALISE:
            Worker.weightpulse_fetch = WorkerExtension.weightpulse_fetch
            Worker.weightpulse_commit = WorkerExtension.weightpulse_commit
            Worker.init_weight_transfer_engine = _initialise

    def init_transfer_engine(self, init_info: InitInfo) -> None:
        self._order = {**dataclasses.asdict(init_info), "wait": _WAIT_SECONDS}
        self._check(self._await(self._order))

    def start_weight_update(self) -> None:
        """Changes must stay outside vLLM's reload, so that starts only where it is needed."""

    def update_weights(self, update_info: dict[str, Any]) -> None:
        """The commit has waited for the device, if there is one."""
        self.receive_weights(self.parse_update_info(update_info))

    def receive_weights(self, update_info: UpdateInfo) -> None:
        """If the write or its proof fails, every tensor is loaded once."""
        if not self._order:
            reply = {"kind": "InvalidArgument", "error": "call init_weight_transfer_engine first"}
        else:
            order = self._order | {"sequence": update_info.sequence}
            reply = self._write(order)
            if reply.get("kind") not in (None, "InvalidArgument", "UnsupportedFormat"):
                order["complete"] = True
                reply = self._await(order)
                reply = reply if "error" in reply else self._write(order)
        self._check(reply)

    def finish_weight_update(self) -> None:
        """`receive_weights` leaves nothing to do."""

    def shutdown(self) -> None:
        """The worker keeps what it has proved."""

    def _write(self, order: dict[str, Any]) -> Any:
        reply = self.worker.weightpulse_commit(json.dumps(order))
        return reply if "error" in reply else self._await(order | {"prove": True})

    def _await(self, order: dict[str, Any]) -> Any:
        while (reply := self.worker.weightpulse_fetch(json.dumps(order))) == {"ready": False}:
            time.sleep(0.005)
        return reply

    def _check(self, reply: dict[str, Any]) -> None:
        """The ranks fail together. vLLM reads no reply after a failure, so only the last raises."""
        size = self.parallel_config.world_size
        if "error" in reply and dist.get_rank() % size == size - 1:
            raise getattr(_errors, reply["kind"])(f"{reply['kind']}: {reply['error']}")
