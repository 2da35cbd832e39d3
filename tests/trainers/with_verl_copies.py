"""The faults of host copies under verl, and what a large model costs its trainer.

The steps are synthetic, and a dict stands for each server. with_verl.py has real ones.
"""

import asyncio
import statistics
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import ray
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from verl.checkpoint_engine import (
    CheckpointEngineManager,
    CheckpointEngineRegistry,
    CheckpointEngineWorker,
)
from verl.single_controller.base import Worker
from verl.single_controller.base.decorator import Dispatch, register
from verl.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
from verl.utils.import_utils import import_external_libs, load_class_from_fqn
from verl.workers.config import CheckpointEngineConfig, RolloutConfig
from verl.workers.engine.fsdp import transformer_impl
from verl.workers.engine_workers import ActorRolloutRefWorker

import weightpulse as wp
from engines.run import FAMILIES
from trainers.checks import LARGE, report_memory


class Actor(Worker):
    """As ActorRolloutRefWorker, whose start-up needs a GPU."""

    update_weights = ActorRolloutRefWorker.update_weights
    execute_checkpoint_engine = ActorRolloutRefWorker.execute_checkpoint_engine

    def __init__(self):
        super().__init__()
        dist.init_process_group("gloo")
        transformer_impl.get_device_id = lambda: "cpu"
        transformer_impl.log_gpu_memory_usage = lambda *_, **__: None
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(FAMILIES["dense"](**LARGE))
        engine = object.__new__(transformer_impl.FSDPEngine)
        engine.module = fully_shard(model, mesh=init_device_mesh("cpu", (self.world_size,)))
        engine.model_config = SimpleNamespace(lora={}, hf_config=model.config)
        engine._uses_fsdp2_cpu_offload_policy = engine._is_offload_param = False
        engine._qat_enabled = False
        self.actor = SimpleNamespace(engine=engine)

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def start(self, config):
        """A second call is a resumed job."""
        import_external_libs(config.custom_backend_module)
        self.checkpoint_engine = CheckpointEngineRegistry.new(
            config.backend,
            is_master=self.rank == 0,
            bucket_size=1 << 20,
            **config.engine_kwargs[config.backend],
        )

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def step(self, dtype="bfloat16"):
        """A synthetic one, which changes about 1% at BF16. Return the gathered model's digest."""
        for parameter in self.actor.engine.module.parameters():
            local = parameter.detach().to_local()
            local += 2.4e-7 * torch.randn_like(local)
        return wp.digest(dict(self.actor.engine.get_per_tensor_param()[0]), dtype=dtype)

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def encode_as_verl(self):
        """Return the bytes and seconds of `delta_sharded`'s encoder, without its gather."""
        engine, started = self.actor.engine, time.perf_counter()
        if not hasattr(engine, "_delta_shard_snap"):
            engine.prime_delta_snapshots()
        entries = list(engine.get_per_tensor_param_delta_shard()[0])
        seconds = time.perf_counter() - started
        return sum(
            4 * len(positions) + values.nbytes for *_, positions, values, _ in entries
        ), seconds

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def measure_memory(self, config):
        def publish():
            self.start(config)
            self.checkpoint_engine.open_stream("bfloat16")
            for step in range(3):
                sending = self.checkpoint_engine.send_weights(self.actor.engine, step)
                with pytest.raises(StopIteration):
                    sending.send(None)

        own = sum(2 * p.to_local().numel() for p in self.actor.engine.module.parameters())
        return report_memory("verl", own, publish)


class Server:
    def __init__(self):
        self.weights, self.failures = {}, 0

    async def update_weights(self, weights, global_steps, wire_format):
        assert wire_format == "named_tensors"
        async for name, tensor in weights:
            self.weights[name] = tensor.clone()
            if self.failures:
                self.failures, self.weights = self.failures - 1, {}
                raise MemoryError("a fault that the test made")


class Rollout(CheckpointEngineWorker):
    def __init__(self, config):
        super().__init__(RolloutConfig(name="vllm", checkpoint_engine=config), None, Server())

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def digest(self):
        return wp.digest(self.server_adapter.weights)

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def fail_once(self):
        self.server_adapter.failures = 1


class Replica:
    """It notes which step its host copy had when generation was stopped."""

    config = SimpleNamespace(dtype="bfloat16")

    def __init__(self, config):
        self.group = start(Rollout, 1, config)
        self.workers, self.at_pause = self.group.workers, []
        self.copy = Path(config.engine_kwargs["weightpulse"]["worker"]["host_copy"])

    async def abort_all_requests(self, **_):
        self.at_pause.append(wp.digest(self.copy) if self.copy.exists() else None)

    async def release_kv_cache(self):
        await asyncio.sleep(0)

    resume_kv_cache = resume_generation = release_kv_cache


def start(kind, size, *arguments):
    pool = RayResourcePool([size], use_gpu=False, max_colocate_count=1)
    return RayWorkerGroup(pool, RayClassWithInitArgs(ray.remote(kind), *arguments))


def config_for(stream, host, **options):
    worker = {"host_copy": str(stream.with_name(host))}
    return CheckpointEngineConfig(
        backend="weightpulse",
        custom_backend_module="weightpulse.verl",
        engine_kwargs={
            "weightpulse": {"url": str(stream), "worker": worker, "threads": 1, **options}
        },
    )


def main(folder):
    ray.init(num_cpus=8, include_dashboard=False, _node_ip_address="127.0.0.1")
    # In processes of their own, since the measurement changes how memory is allocated.
    print(*start(Actor, 2).measure_memory(config_for(folder / "measured", "none")), sep="\n")
    config, actor = config_for(folder / "stream", "first"), start(Actor, 2)
    actor.start(config)
    first, ours, theirs = Replica(config), [], []
    manager = load_class_from_fqn("weightpulse.verl.Manager", "manager")(config, actor, [first])
    for step in range(10):
        expected = actor.step()[0]
        if step == 3:
            first.group.fail_once()
        if step == 4:
            with (first.copy / "model.safetensors").open("r+b") as damaged:
                damaged.seek(-9, 2)
                damaged.write(b"damage")
        if step == 5:
            actor.start(config)
        if step == 6:
            manager.add_replicas([Replica(config_for(folder / "stream", "late"))])
        metrics = manager.update_weights(step)
        for replica in manager.replicas:
            assert replica.group.digest() == [expected] == replica.at_pause[-1:]
        assert metrics["weightpulse/retries"] == (step == 3)
        assert (metrics["weightpulse/changed"] < 0.02) == (step != 0)
        sizes, seconds = zip(*actor.encode_as_verl(), strict=True)
        ours.append((metrics["weightpulse/bytes"], metrics["weightpulse/publish_s"]))
        theirs.append((sum(sizes), max(seconds)))
    for name, rows in [("weightpulse", ours), ("delta_sharded", theirs)]:
        size, seconds = map(statistics.median, zip(*rows[1:], strict=True))
        print(f"measured: {name}: {size:,} bytes in {1000 * seconds:.0f} ms")

    # Most of verl's trainers have only its own manager.
    config = config_for(folder / "stream", "first")
    actor.start(config)
    stock = CheckpointEngineManager(config, actor, manager.replicas)
    for step in range(10, 13):
        expected = actor.step()[0]
        assert stock.update_weights(step)["weightpulse/changed"] < 0.02
        assert [replica.group.digest() for replica in stock.replicas] == [[expected]] * 2

    print("passed")


if __name__ == "__main__":
    from trainers import with_verl_copies

    with_verl_copies.main(Path(sys.argv[1]))
