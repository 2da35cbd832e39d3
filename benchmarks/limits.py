"""Our operations, each against the plain pass over memory that bounds it."""

import itertools
import json
import statistics
import subprocess
import tempfile
import time
import timeit
import uuid
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import weightpulse
from inputs import CLI, Weights, bf16, copy_of, size_of, synthetic
from measure import Row, best_times, memcmp, memcpy

Actions = dict[str, Callable[[], object]]
MANY = 100_000


def kernels(elements: int, rounds: int) -> list[Row]:
    old, new, master = synthetic(elements, bf16, bf16, np.asarray)
    held, twin = copy_of(old), copy_of(old)
    unrelated = {name: np.zeros_like(array) for name, array in old.items()}
    patches = {codec: weightpulse.diff(old, new, codec) for codec in ("relative", "absolute")}
    anchor = weightpulse.anchor(new)

    from_fp32 = partial(weightpulse.diff, old, master, "relative", 1, dtype="bfloat16")
    actions: Actions = {
        "memcmp": lambda: memcmp(old, twin),
        "memcpy": lambda: memcpy(twin, old),
        "diff relative": lambda: weightpulse.diff(old, new, "relative", 1),
        "diff absolute": lambda: weightpulse.diff(old, new, "absolute", 1),
        "diff relative from FP32": from_fp32,
        "prepare relative": lambda: weightpulse.prepare(patches["relative"], twin, 1),
        "prepare absolute": lambda: weightpulse.prepare(patches["absolute"], twin, 1),
        "commit": weightpulse.prepare(patches["relative"], held, 1).commit,
        "anchor encode": lambda: weightpulse.anchor(new, 1),
        "anchor decode": weightpulse.prepare(anchor, unrelated, 1).commit,
        "anchor over near weights": weightpulse.prepare(anchor, held, 1).commit,
    }
    times = best_times(actions, rounds)
    rows = []
    for name in actions:
        limit = "memcmp" if name.startswith(("diff", "memcmp")) else "memcpy"
        rows.append(
            {
                "operation": name,
                "ms": 1000 * times[name],
                "GB/s": size_of(old) / times[name] / 1e9,
                "times the limit": times[name] / times[limit],
                "limit": limit,
            }
        )
    return rows


def publishing(old: Weights, new: Weights, **options: Any) -> Callable[[], object]:
    """Each call publishes a step, from `old` to `new` and back in turn."""
    publisher = weightpulse.Publisher(f"memory://{uuid.uuid4()}", threads=1, **options)
    publisher.publish(old, 0)
    sides = itertools.cycle([new, old])
    return lambda: publisher.publish(next(sides), 0)


def fetch_news(subscriber: weightpulse.Subscriber) -> weightpulse.StreamUpdate:
    update = subscriber.fetch()
    assert update
    return update


def fetching(old: Weights, new: Weights) -> Callable[[], object]:
    """Each call fetches the same step, since nothing commits it."""
    url = f"memory://{uuid.uuid4()}"
    with weightpulse.Publisher(url) as publisher:
        publisher.publish(old, 0)
        subscriber = weightpulse.Subscriber(url, copy_of(old), threads=1)
        subscriber.sync()
        publisher.publish(new, 1)
    return partial(fetch_news, subscriber)


def against(old: Weights, rounds: int, limits: dict[str, str], actions: Actions) -> list[Row]:
    twin = copy_of(old)
    passes: Actions = {"memcmp": partial(memcmp, old, twin), "memcpy": partial(memcpy, twin, old)}
    times = best_times(passes | actions, rounds)
    return [
        {
            "operation": name,
            "ms": 1000 * times[name],
            "times the limit": times[name] / times[limit],
            "limit": limit,
        }
        for name, limit in limits.items()
    ]


def sparse_steps(elements: int, rounds: int) -> list[Row]:
    masters = synthetic(elements, np.asarray, np.asarray)
    old, new = synthetic(elements, bf16, bf16)
    actions = {
        "publish": publishing(old, new),
        "publish from FP32": publishing(*masters, dtype="bfloat16"),
        "fetch": fetching(old, new),
    }
    return against(old, rounds, dict.fromkeys(actions, "memcmp") | {"fetch": "memcpy"}, actions)


def dense_steps(elements: int, rounds: int) -> list[Row]:
    old, new = synthetic(elements, np.asarray, np.asarray)
    patch = weightpulse.diff(old, new)
    actions: Actions = {
        "diff of F32": lambda: weightpulse.diff(old, new, threads=1),
        "prepare of F32": lambda: weightpulse.prepare(patch, old, threads=1),
    }
    return against(old, rounds, {"diff of F32": "memcmp", "prepare of F32": "memcpy"}, actions)


def many_tensors(rounds: int) -> list[Row]:
    """Torch tensors of 512 bytes, of which 1,000 change. A step writes them in place."""
    import torch

    flat = (0.02 * torch.randn(MANY, 8, 32, generator=torch.manual_seed(0))).bfloat16()
    names = [f"model.layers.{i // 1000}.mlp.experts.{i % 1000}.weight" for i in range(MANY)]
    trainer, worker = (dict(zip(names, each, strict=True)) for each in (flat, flat.clone()))
    url = f"memory://{uuid.uuid4()}"
    publisher = weightpulse.Publisher(url, threads=1)
    publisher.publish(trainer, 0)
    subscriber = weightpulse.Subscriber(url, worker, threads=1)
    subscriber.sync()
    updates = []
    actions: Actions = {
        "step": lambda: flat.view(torch.int16)[::100, 0, 0].add_(1),
        "publish": lambda: publisher.publish(trainer, 0),
        "fetch": lambda: updates.append(fetch_news(subscriber)),
        "commit": lambda: updates.pop().commit(),
    }
    times = best_times(actions, rounds)
    assert weightpulse.digest(worker) == weightpulse.digest(trainer)
    return [
        {"operation": f"{name}, {MANY:,} tensors", "ms": 1000 * times[name]}
        for name in ("publish", "fetch", "commit")
    ]


def small_fetches() -> list[Row]:
    """The worker's processor time for a fetch of a tiny step, which is all overhead."""
    old, new = synthetic(1 << 17, bf16, bf16)
    with tempfile.TemporaryDirectory() as folder, weightpulse.Publisher(folder) as publisher:
        publisher.publish(old, 0)
        command = [str(CLI), "serve", folder, "--port=0", "--json"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
            try:
                assert server.stdout
                urls = {
                    "from a folder": folder,
                    "over HTTP": json.loads(server.stdout.readline())["url"],
                }
                workers = {
                    way: weightpulse.Subscriber(url, copy_of(old)) for way, url in urls.items()
                }
                for worker in workers.values():
                    worker.sync()
                publisher.publish(new, 1)
                for worker in workers.values():
                    assert worker.fetch(timeout=30)
                return [
                    {
                        "operation": f"tiny fetch {way}, CPU time",
                        "ms": 1000 * processor_time(partial(fetch_news, worker)),
                    }
                    for way, worker in workers.items()
                ]
            finally:
                server.kill()


def processor_time(action: Callable[[], object]) -> float:
    return (
        statistics.median(timeit.repeat(action, timer=time.process_time, repeat=50, number=10)) / 10
    )


def through_a_stream(elements: int, rounds: int) -> list[Row]:
    """On one thread, with the default codec and a store in memory."""
    return (
        sparse_steps(elements, rounds)
        + dense_steps(elements // 2, rounds)
        + many_tensors(rounds)
        + small_fetches()
    )
