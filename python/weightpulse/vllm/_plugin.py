"""The backend that --weight-transfer-config '{"backend": "weightpulse"}' picks.

The backend gives the workers WorkerExtension's methods, since vLLM's routes for backends return
nothing. Those routes work too, but the workers then do not serve during the download.
"""

import contextlib
import dataclasses
import json
import math
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from vllm.distributed.weight_transfer import base
from vllm.v1.worker.gpu_worker import Worker

from weightpulse import _core
from weightpulse._errors import Error, InvalidArgument, logger
from weightpulse.vllm._extension import WorkerExtension

_INITIALISE = Worker.init_weight_transfer_engine


def _initialise(worker: Any, init_info: dict[str, Any]) -> None:
    """Give the backend its worker, which vLLM does not pass to it."""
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
    """Downloads each version in `init_transfer_engine`, the only call that needs no pause."""

    init_info_cls = InitInfo
    update_info_cls = UpdateInfo
    supports_draft_weight_update = False
    worker: Any = None
    _info: InitInfo | None = None

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        if Worker.init_weight_transfer_engine is _INITIALISE:
            Worker.weightpulse_fetch = WorkerExtension.weightpulse_fetch
            Worker.weightpulse_commit = WorkerExtension.weightpulse_commit
            Worker.init_weight_transfer_engine = _initialise

    def init_transfer_engine(self, init_info: InitInfo) -> None:
        self._info = init_info
        with self._failing_together():
            self._client().prefetch(*_arguments(init_info))

    def start_weight_update(self) -> None:
        """Do nothing: changes must bypass vLLM's reload, so the agent starts one only if needed."""

    def update_weights(self, update_info: dict[str, Any]) -> None:
        """Skip vLLM's wait for the device, since the commit has already waited."""
        self.receive_weights(self.parse_update_info(update_info))

    def receive_weights(self, update_info: UpdateInfo) -> None:
        with self._failing_together():
            if not self._info or self._info.sequence != update_info.sequence:
                raise InvalidArgument(
                    f"call init_weight_transfer_engine for version {update_info.sequence} first"
                )
            self._client().update(*_arguments(self._info))

    def finish_weight_update(self) -> None:
        """`receive_weights` leaves nothing to do."""

    def shutdown(self) -> None:
        """The worker keeps what it has proved."""

    def _client(self) -> _core.EngineClient:
        """The core drives this worker through the same steps as it does a whole server."""

        def ask(method: str, request: str) -> str:
            return json.dumps(getattr(self.worker, f"weightpulse_{method}")(request))

        assert self._info
        options = _core.EngineClientOptions(
            settings=json.dumps(self._info.settings), timeout=math.inf, warn=logger.warning
        )
        return _core.EngineClient.in_worker(ask, options)

    @contextlib.contextmanager
    def _failing_together(self) -> Iterator[None]:
        """vLLM reads no reply after a failure, so only the last rank raises."""
        try:
            yield
        except Error as error:
            size = self.parallel_config.world_size
            if dist.get_rank() % size == size - 1:
                raise type(error)(f"{type(error).__name__}: {error}") from None


def _arguments(info: InitInfo) -> tuple[_core.VersionSelector, bool, bytes]:
    try:
        digest = bytes.fromhex(info.digest)
    except (TypeError, ValueError):
        raise InvalidArgument(f"{info.digest!r} is no digest") from None
    return _core.VersionSelector(sequence=info.sequence), bool(info.complete), digest
