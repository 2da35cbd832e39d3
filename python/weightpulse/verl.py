"""verl: the checkpoint engine "weightpulse", which importing this registers, and its manager.

Run with verl 0.9.1.
"""

import asyncio
import functools
import inspect
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from weightpulse._api.engine import EngineSubscriber, EngineUpdate
from weightpulse._api.patch import cast_of
from weightpulse._errors import Conflict, InvalidArgument, logger
from weightpulse._hooks import verl as _checked  # noqa: F401
from weightpulse._hooks.check import wrap
from weightpulse._modules.casts import wide_patterns
from weightpulse._publish.plan import Gathered
from weightpulse.torch import Shard, ShardedPublisher

try:
    from verl.checkpoint_engine import base
    from verl.utils.ray_utils import auto_await
    from verl.workers.engine.spec import derive_dtensor_placement
except ImportError as error:
    raise ImportError(f"weightpulse.verl needs the hooks of verl 0.9.1: {error}") from error

__all__ = ["Manager"]

_TRIES = 3
_TRAVELS_WIDE = (
    "verl hands over float32 tensors without their model, so none is rounded and patches are far "
    "larger; set dtype to bfloat16, and name any that must stay float32 in keep"
)
_UNMERGED = "verl exports the frozen base without its LoRA adapter; set lora.merge=True"


@base.CheckpointEngineRegistry.register("weightpulse")
class _Engine(base.CheckpointEngine):  # type: ignore[misc]
    """verl makes one for each rank of the trainer, with `is_master`, and of each rollout server.

    verl does not expose a server's memory, so every update loads all tensors from the proved host
    copy.
    """

    def __init__(
        self,
        bucket_size: int,
        is_master: bool | None = None,
        url: str = "",
        worker: Mapping[str, Any] | None = None,
        timeout: float = 1800,
        **options: Any,
    ) -> None:
        reading = {"url": url, "start_from": options.get("start_from"), **(worker or {})}
        if not url or not reading.get("host_copy"):
            raise InvalidArgument("engine_kwargs.weightpulse needs a url and a worker.host_copy")
        if is_master is None:
            self._subscriber = EngineSubscriber(**reading)
        else:
            self._publisher = ShardedPublisher(url, **{"dtype": "bfloat16", **options})
            _keep_exports_with_their_model()
        self._has_dtype, self._has_warned = "dtype" in options, False
        self._is_bfloat16 = cast_of(options.get("dtype", "bfloat16"), ()).dtype == "bfloat16"
        self._is_master, self._timeout = is_master, timeout
        self._sends_shards: bool | None = None
        self._sequence = 0
        self._fetched: EngineUpdate | None = None

    def prepare(self) -> dict[str, Any]:
        if self._is_master is None:
            return {}
        newest = self._publisher.flush()
        return {"sequence": newest.sequence + 1 if newest else 1}

    @classmethod
    def build_topology(
        cls, actors: int, rollouts: int, metadata: list[dict[str, Any]]
    ) -> tuple[dict[str, list[Any]], dict[str, list[Any]]]:
        sequence = metadata[0]["sequence"]
        return {"sequence": [sequence] * actors}, {"sequence": [sequence] * rollouts}

    def init_process_group(self, sequence: int) -> None:
        self._sequence, self._fetched = sequence, None

    def finalize(self) -> None:
        self._fetched = None

    def download(self, sequence: int) -> int:
        """Download a version, and return the number of bytes downloaded."""
        self.init_process_group(sequence)
        self._fetched = self._subscriber.fetch(self._timeout, sequence=sequence, complete=True)
        assert self._fetched
        return self._fetched.info.bytes

    async def send_weights(self, weights: Any, global_steps: int | None = None) -> dict[str, float]:
        """`weights` are gathered tensors, or the training engine itself."""
        started = time.perf_counter()
        model = weights.model if isinstance(weights, Gathered) else getattr(weights, "module", None)
        model = model if isinstance(model, torch.nn.Module) else None
        pairs = self._pairs_of(weights)
        if model is not None:
            pairs = Gathered(pairs, model)
        elif not self._has_dtype:
            pairs = Gathered(map(self._warn_if_wide, pairs), None)
        published = self._publisher.publish(pairs, global_steps or 0)
        encoded = time.perf_counter()
        self._publisher.flush()
        return {
            "weightpulse/sequence": published.sequence,
            "weightpulse/bytes": published.bytes,
            "weightpulse/dense_bytes": published.dense_bytes,
            "weightpulse/changed": published.changed / max(1, published.elements),
            "weightpulse/publish_s": encoded - started,
            "weightpulse/upload_s": time.perf_counter() - encoded,
        }

    def _warn_if_wide(self, pair: tuple[str, Any]) -> tuple[str, Any]:
        tensor = pair[1]
        if tensor.dtype == torch.float32 and tensor.dim() > 1 and not self._has_warned:
            self._has_warned = True
            logger.warning(_TRAVELS_WIDE)
        return pair

    def _pairs_of(self, weights: Any) -> Iterator[tuple[str, Any]]:
        if not isinstance(weights, Iterable):
            if self._sends_shards is None:
                self._sends_shards = self._is_bfloat16 and _has_plain_shards(weights)
            if self._sends_shards:
                return _shards_of(weights)
            weights, adapter = weights.get_per_tensor_param()
            if adapter is not None:
                raise InvalidArgument(_UNMERGED)
        return (pair for pair in map(_unless_unmerged, weights) if self._is_master)

    async def receive_weights(
        self, global_steps: int | None = None
    ) -> AsyncIterator[tuple[str, torch.Tensor]]:
        if not self._fetched:
            await asyncio.to_thread(self.download, self._sequence)
        update, self._fetched = self._fetched, None
        assert update
        if update.version.step != (global_steps or 0):
            raise Conflict(
                f"version {self._sequence} is step {update.version.step}, not {global_steps}"
            )
        device = torch.accelerator.current_accelerator(check_available=True)
        for name, tensor in update.tensors():
            yield name, tensor.to(device)
        update.commit(lambda: None)


@functools.cache
def _keep_exports_with_their_model() -> None:
    """verl's own manager hands over only the tensors, which cannot say what must stay float32."""
    from verl.workers.engine.fsdp.transformer_impl import FSDPEngine

    def export(stock: Any, engine: Any, *arguments: Any, **keywords: Any) -> Any:
        pairs, adapter = stock(engine, *arguments, **keywords)
        return (pairs if adapter else Gathered(pairs, engine.module)), adapter

    wrap(FSDPEngine, "get_per_tensor_param", export)


def _unless_unmerged(pair: tuple[str, Any]) -> tuple[str, Any]:
    if ".base_layer." in pair[0]:
        raise InvalidArgument(_UNMERGED)
    return pair


def _has_plain_shards(engine: Any) -> bool:
    """Whether the engine's shards are boxes of the tensors that it would gather.

    The engine casts every shard to BF16, so no tensor may need float32.
    """
    return (
        any(kind.__name__ == "FSDPEngine" for kind in type(engine).__mro__[:2])
        and not getattr(engine, "_qat_enabled", False)
        and not any(hasattr(module, "peft_config") for module in engine.module.modules())
        and not any(name.endswith(".experts") for name, _ in engine.module.named_modules())
        and not wide_patterns(engine.module, "bfloat16")
    )


def _shards_of(engine: Any) -> Iterator[tuple[str, Any]]:
    for name, flat, spec in engine.get_per_tensor_param_shard()[0]:
        place = derive_dtensor_placement(spec)[0]
        if isinstance(place, int):
            yield name, flat.view(spec.full_shape)
        else:
            yield name, Shard(flat.view(place.local_shape), spec.full_shape, place.global_offset)


class Manager(base.CheckpointEngineManager):  # type: ignore[misc]
    """A checkpoint engine manager, to name as verl's `checkpoint_manager_class`.

    Each trainer rank then sends only its shards, and servers go on generating until they have
    downloaded. A replica's download or load is tried up to three times.
    """

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        from verl.workers.engine_workers import ActorRolloutRefWorker

        if "mode" not in inspect.signature(ActorRolloutRefWorker.update_weights).parameters:
            raise ImportError(
                "this verl's update_weights takes no mode, so it hands over no shards"
            )

    @auto_await  # type: ignore[untyped-decorator]
    async def update_weights(self, global_steps: int | None = None) -> Any:
        """Bring every replica to the trainer's weights, and return the metrics."""
        if self.backend != "weightpulse":
            return await super().update_weights(global_steps)
        # verl hands the training engine to the checkpoint engine only in this mode.
        sent = self.actor_wg.update_weights(global_steps=global_steps, mode="delta_sharded")
        metrics = dict((await asyncio.gather(*sent))[0])
        sequence, retries = metrics["weightpulse/sequence"], []

        async def on_each_replica(call: Callable[[Any], Awaitable[Any]]) -> list[Any]:
            async def with_retries(replica: Any) -> Any:
                for tries in range(1, _TRIES + 1):
                    calls = map(call, replica.workers)
                    results = await asyncio.gather(*calls, return_exceptions=True)
                    faults = [each for each in results if isinstance(each, BaseException)]
                    if not faults:
                        return results
                    if tries == _TRIES:
                        raise faults[0]
                    logger.warning("a rollout worker failed, and is tried again: %s", faults[0])
                    retries.append(replica)
                    await asyncio.sleep(tries)

            return await asyncio.gather(*map(with_retries, self.replicas))

        async def load(worker: Any) -> None:
            if retries:  # The worker may have been restarted since its download.
                await worker.execute_checkpoint_engine.remote("download", sequence)
            await worker.update_weights.remote(global_steps=global_steps)

        started = time.perf_counter()
        sizes = await on_each_replica(
            lambda worker: worker.execute_checkpoint_engine.remote("download", sequence)
        )
        paused = time.perf_counter()
        await self.abort_replicas()
        await self.release_kv_cache_replicas()
        await on_each_replica(load)
        await self.resume_kv_cache_replicas()
        await self.resume_generation_replicas()
        return metrics | {
            "weightpulse/downloaded_bytes": sum(map(sum, sizes)),
            "weightpulse/download_s": paused - started,
            "weightpulse/pause_s": time.perf_counter() - paused,
            "weightpulse/retries": len(retries),
        }
