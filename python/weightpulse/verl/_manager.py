"""The order of a sync: the trainer publishes, and then each replica takes the version."""

import asyncio
import functools
import inspect
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from verl.checkpoint_engine import base
from verl.utils.ray_utils import auto_await

from weightpulse._errors import logger
from weightpulse._servers.client import Client, ServerUpdate
from weightpulse.verl._engine import NAME, has_host_copy

Metrics = dict[str, float]

_TRIES = 3
_UPDATE_WEIGHTS = base.CheckpointEngineManager.update_weights


class Manager(base.CheckpointEngineManager):  # type: ignore[misc]
    """A checkpoint engine manager, to name as verl's `checkpoint_manager_class`.

    Naming it is optional: under the backend "weightpulse", verl's own manager does the same.
    """

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        from verl.workers.engine_workers import ActorRolloutRefWorker

        if "mode" not in inspect.signature(ActorRolloutRefWorker.update_weights).parameters:
            raise ImportError("this verl's update_weights takes no mode, so it hands over no model")

    @auto_await  # type: ignore[untyped-decorator]
    async def update_weights(self, global_steps: int | None = None) -> Any:
        """Bring every replica to the trainer's weights, and return the metrics."""
        if self.backend != NAME:
            return await _UPDATE_WEIGHTS(self, global_steps)
        return await _Sync(self, global_steps).run()


# Most of verl's trainers take no other manager. Its own would have vLLM discard the weights that a
# patch applies to, and would hand over tensors without the model that they came from.
base.CheckpointEngineManager.update_weights = Manager.update_weights


class _Sync:
    def __init__(self, manager: Any, step: int | None) -> None:
        self._manager, self._step = manager, step
        self._settings = manager.config.engine_kwargs[NAME]
        self._retries = 0

    async def run(self) -> Metrics:
        metrics = await self._publish()
        version = metrics["sequence"], metrics.pop("digest")
        is_copied = has_host_copy(self._settings.get("worker"))
        metrics |= await (self._load_copies if is_copied else self._update_servers)(*version)
        metrics["retries"] = self._retries
        return {f"{NAME}/{name}": value for name, value in metrics.items()}

    async def _publish(self) -> dict[str, Any]:
        trainer, replicas = self._manager.actor_wg, self._manager.replicas
        dtype, ranks = replicas[0].config.dtype if replicas else "auto", trainer.world_size
        await asyncio.gather(
            *trainer.execute_checkpoint_engine(["open_stream"] * ranks, [dtype] * ranks)
        )
        # verl hands the training engine to the checkpoint engine only in this mode.
        sent = trainer.update_weights(global_steps=self._step, mode="delta_sharded")
        return dict((await asyncio.gather(*sent))[0])

    async def _update_servers(self, sequence: int, digest: str) -> Metrics:
        """Each server writes the changes into its own memory, and proves it."""
        options = {"timeout": self._settings.get("timeout", 1800)}
        options |= self._settings.get("worker") or {}

        async def update(server: Any) -> ServerUpdate:
            host, port = await server.get_server_address.remote()
            client = Client(f"http://{f'[{host}]' if ':' in host else host}:{port}", **options)
            # The loop's own pool has too few threads for a large job's servers to work at once.
            with ThreadPoolExecutor(1) as pool:
                call = functools.partial(client.update, sequence, digest=digest)
                done = await asyncio.wrap_future(pool.submit(call))
            if self._step is not None:
                await server.set_global_steps.remote(self._step)
            return done

        paused = time.perf_counter()
        # verl labels each reply with one step, so no request may go on across the update.
        await self._manager.abort_replicas()
        # Of a server that spans nodes, only the first node takes calls.
        done = await self._on_each_replica(lambda r: list(map(update, r.servers[:: r.nnodes])))
        await self._manager.resume_generation_replicas()
        return {
            "downloaded_bytes": sum(each.info.bytes for each in done),
            "pause_s": time.perf_counter() - paused,
            "complete_loads": sum(each.was_complete for each in done),
            "reloaded_tensors": sum(len(each.proof.reloaded) for each in done),
        }

    async def _load_copies(self, sequence: int, digest: str) -> Metrics:
        """Each worker patches its host copy, and verl loads all of it into the server."""

        async def download(worker: Any) -> Any:
            return await worker.execute_checkpoint_engine.remote("download", sequence, digest)

        async def load(worker: Any) -> None:
            if self._retries:  # The worker may have been restarted since its download.
                await download(worker)
            await worker.update_weights.remote(global_steps=self._step)

        started = time.perf_counter()
        sizes = await self._on_each_replica(lambda replica: list(map(download, replica.workers)))
        paused = time.perf_counter()
        await self._manager.abort_replicas()
        await self._manager.release_kv_cache_replicas()
        await self._on_each_replica(lambda replica: list(map(load, replica.workers)))
        await self._manager.resume_kv_cache_replicas()
        await self._manager.resume_generation_replicas()
        return {
            "downloaded_bytes": sum(sizes),
            "download_s": paused - started,
            "pause_s": time.perf_counter() - paused,
        }

    async def _on_each_replica(self, calls_for: Callable[[Any], list[Awaitable[Any]]]) -> list[Any]:
        """Return the results of all calls. If one fails, all of its replica's are made again."""

        async def with_retries(replica: Any) -> list[Any]:
            for tries in range(1, _TRIES):
                results = await asyncio.gather(*calls_for(replica), return_exceptions=True)
                faults = [each for each in results if isinstance(each, BaseException)]
                if not faults:
                    return results
                logger.warning("a rollout worker failed, and is tried again: %s", faults[0])
                self._retries += 1
                await asyncio.sleep(tries)
            return await asyncio.gather(*calls_for(replica))

        replicas = await asyncio.gather(*map(with_retries, self._manager.replicas))
        return [result for results in replicas for result in results]
