"""Our operations, each against the plain pass over memory that bounds it."""

import itertools
import uuid
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import weightpulse
from inputs import Weights, bf16, copy_of, size_of, synthetic
from measure import Row, best_times, memcmp, memcpy, on_two_threads

Actions = dict[str, Callable[[], object]]
MANY = 100_000


def kernels(elements: int, rounds: int) -> list[Row]:
    old, new, master = synthetic(elements, bf16, bf16, np.asarray)
    held, twin = copy_of(old), copy_of(old)
    unrelated = {name: np.zeros_like(array) for name, array in old.items()}
    patches = {codec: weightpulse.diff(old, new, codec) for codec in ("relative", "absolute")}
    anchor = weightpulse.anchor(new)

    def operations(threads: int) -> Actions:
        memcpy(held, old)
        return {
            "diff relative": lambda: weightpulse.diff(old, new, "relative", threads),
            "diff absolute": lambda: weightpulse.diff(old, new, "absolute", threads),
            "diff relative from FP32": lambda: weightpulse.diff(
                old, master, "relative", threads, dtype="bfloat16"
            ),
            "prepare relative": lambda: weightpulse.prepare(patches["relative"], twin, threads),
            "prepare absolute": lambda: weightpulse.prepare(patches["absolute"], twin, threads),
            "commit": weightpulse.prepare(patches["relative"], held, threads).commit,
            "anchor encode": lambda: weightpulse.anchor(new, threads),
            "anchor decode": weightpulse.prepare(anchor, unrelated, threads).commit,
            "anchor over near weights": weightpulse.prepare(anchor, held, threads).commit,
        }

    one, two = operations(1), operations(2)
    limits = {"memcmp": lambda: memcmp(old, twin), "memcpy": lambda: memcpy(twin, old)}
    two["memcmp"] = partial(on_two_threads, memcmp, old, twin)
    two["memcpy"] = partial(on_two_threads, memcpy, twin, old)
    times = best_times(
        {**limits, **one, **{f"{name} 2": action for name, action in two.items()}}, rounds
    )
    rows = []
    for name in [*limits, *one]:
        limit = "memcmp" if name.startswith(("diff", "memcmp")) else "memcpy"
        rows.append(
            {
                "operation": name,
                "ms": 1000 * times[name],
                "GB/s": size_of(old) / times[name] / 1e9,
                "times the limit": times[name] / times[limit],
                "limit": limit,
                "speed-up on 2 threads": times[name] / times[f"{name} 2"],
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


def through_a_stream(elements: int, rounds: int) -> list[Row]:
    """On one thread, with the default codec and a store in memory."""
    return (
        sparse_steps(elements, rounds) + dense_steps(elements // 2, rounds) + many_tensors(rounds)
    )
