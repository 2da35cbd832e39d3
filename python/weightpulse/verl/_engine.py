"""The checkpoint engine, of which verl makes one for each rank of the trainer and of a server."""

import time
from collections.abc import AsyncIterator, Mapping
from typing import Any, NoReturn

import torch
from verl.checkpoint_engine import base

from weightpulse._api.engine import EngineSubscriber, EngineUpdate
from weightpulse._api.patch import cast_of
from weightpulse._errors import Conflict, InvalidArgument
from weightpulse.torch import ShardedPublisher
from weightpulse.verl._export import Export

NAME = "weightpulse"
# vLLM's other names for dtypes. With "auto" the server's is unknown, so nothing is rounded.
_DTYPES = {"half": "float16", "float": "float32", "auto": None}


def has_host_copy(worker: Mapping[str, Any] | None) -> bool:
    """Whether verl loads the servers from a host copy. Otherwise they update themselves."""
    return bool(worker and worker.get("host_copy"))


@base.CheckpointEngineRegistry.register(NAME)
class Engine(base.CheckpointEngine):  # type: ignore[misc]
    """Only the trainer's ranks get `is_master`. The manager makes all the calls."""

    def __init__(
        self,
        bucket_size: int,
        is_master: bool | None = None,
        url: str = "",
        worker: Mapping[str, Any] | None = None,
        timeout: float = 1800,
        **options: Any,
    ) -> None:
        if not url:
            raise InvalidArgument("engine_kwargs.weightpulse needs a url")
        if is_master is None and has_host_copy(worker):
            reading = {"url": url, "start_from": options.get("start_from"), **(worker or {})}
            self._subscriber = EngineSubscriber(**reading)
        self._url, self._is_master, self._timeout = url, bool(is_master), timeout
        self._options = {"codec": "relative" if has_host_copy(worker) else "absolute", **options}
        self._publisher: ShardedPublisher | None = None
        self._export: Export | None = None
        self._fetched: EngineUpdate | None = None

    def prepare(self, *_: Any, **__: Any) -> NoReturn:
        raise InvalidArgument(
            "weightpulse forms no process group; call the manager's update_weights"
        )

    build_topology = init_process_group = finalize = prepare

    def open_stream(self, served_dtype: str) -> None:
        """Make the publisher at the first call. By default it rounds to the servers' dtype."""
        if not self._publisher:
            options = {"dtype": _DTYPES.get(served_dtype, served_dtype), **self._options}
            self._cast = cast_of(options["dtype"], options.get("keep", ()))
            self._publisher = ShardedPublisher(self._url, **options)

    async def send_weights(self, weights: Any, global_steps: int | None = None) -> dict[str, Any]:
        """`weights` is the training engine. Return the version's digest beside the metrics."""
        if not self._publisher:
            self.prepare()
        started = time.perf_counter()
        self._export = self._export or Export(weights, self._cast, self._is_master)
        published = self._publisher.publish(self._export.weights(), global_steps or 0)
        encoded = time.perf_counter()
        self._publisher.flush()
        return {
            "digest": published.digest,
            "sequence": published.sequence,
            "bytes": published.bytes,
            "dense_bytes": published.dense_bytes,
            "changed": published.changed / max(1, published.elements),
            "publish_s": encoded - started,
            "upload_s": time.perf_counter() - encoded,
        }

    def download(self, sequence: int, digest: str) -> int:
        """Bring the host copy to a version, and return the number of bytes downloaded."""
        self._fetched = None
        update = self._subscriber.fetch(self._timeout, sequence=sequence, complete=True)
        assert update
        if update.version.digest != digest:
            raise Conflict(f"version {sequence} of the worker's stream has other weights")
        self._fetched = update
        return update.info.bytes

    async def receive_weights(
        self, global_steps: int | None = None
    ) -> AsyncIterator[tuple[str, torch.Tensor]]:
        """Yield every tensor of the version that was downloaded."""
        update, self._fetched = self._fetched, None
        if not update:
            raise Conflict("this worker has downloaded no version")
        device = torch.accelerator.current_accelerator(check_available=True)
        for name, tensor in update.tensors():
            yield name, tensor.to(device)
        update.commit(lambda: None)
