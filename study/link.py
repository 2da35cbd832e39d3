"""A real trainer and worker that take turns, across a link that the kernel limits.

Run it under `cable.ISOLATED`. Prompts and rollouts are tiny, and go through a pipe.
"""

import json
import random
import socket
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from transformers import AutoTokenizer

import weightpulse
from cable import TRAINER, TrainerEnd, worker_end
from grpo import train_step
from language import Run, load, make_optimizer, sample, sha256, weights_of

DENSE_PORT, STREAM_PORT = 8421, 8420
STEPS = 3
# In Mbit/s. None leaves the link open, which measures the cost of everything but the wire.
RATES: dict[str, list[float | None]] = {
    "patches": [None, 0.5, 2, 8, 250, 1000],
    "dense": [None, 250, 1000, 4000],
}


def raw(tensor: torch.Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data


def worker() -> None:
    pipes = worker_end()
    tokenizer, policy = AutoTokenizer.from_pretrained(Run.model), load(Run.model, torch.bfloat16)
    held, rng = weights_of(policy), random.Random(Run.seed)
    torch.manual_seed(Run.seed)
    subscriber = weightpulse.Subscriber(f"http://{TRAINER}:{STREAM_PORT}", held)
    pipes.receive()
    with socket.create_connection((TRAINER, DENSE_PORT)) as connection:
        while method := pipes.receive():
            if method == "dense":
                for tensor in held.values():
                    connection.recv_into(raw(tensor), flags=socket.MSG_WAITALL)
            else:
                subscriber.sync()
            pipes.send("synced")
            pipes.send(sample(policy, tokenizer, rng))
            pipes.send(sha256(held))


def trainer(url: str) -> list[dict[str, Any]]:
    model = load(Run.model, torch.float32)
    master, optimizer = weights_of(model), make_optimizer(model, Run())
    rows = []
    with (
        TrainerEnd(__file__, "worker") as pipes,
        weightpulse.Publisher(url, dtype="bfloat16") as publisher,
        weightpulse.Server(url, host=TRAINER, port=STREAM_PORT, public=True),
        socket.create_server((TRAINER, DENSE_PORT)) as listener,
        ThreadPoolExecutor(1) as sender,
    ):
        pipes.send("listening")
        connection, _ = listener.accept()

        def step(method: str) -> dict[str, float]:
            started = time.perf_counter()
            if method == "dense":
                pipes.send(method)
                # One tensor is cast while the one before is on the wire.
                sends = [
                    sender.submit(connection.sendall, raw(t.bfloat16())) for t in master.values()
                ]
                size = sum(2 * tensor.numel() for tensor in master.values())
                sends[-1].result()
            else:
                size = publisher.publish(master, 0).bytes
                pipes.send(method)
            pipes.receive()
            synced = time.perf_counter()
            group = pipes.receive()
            rolled_out = time.perf_counter()
            if pipes.receive() != sha256({name: t.bfloat16() for name, t in master.items()}):
                raise AssertionError("the worker differs from the trainer")
            checked = time.perf_counter()
            train_step(model, optimizer, [group])
            work = time.perf_counter() - checked + rolled_out - synced
            return {"bytes": size, "sync": synced - started, "work": work}

        for _ in range(2):
            step("patches")
        for method, rates in RATES.items():
            for rate in rates:
                pipes.limit(rate)
                steps = [step(method) for _ in range(STEPS)]
                means = {key: sum(each[key] for each in steps) / STEPS for key in steps[0]}
                rows.append({"method": method, "mbit": rate, **means})
    return rows


if __name__ == "__main__":
    if sys.argv[1:] == ["worker"]:
        worker()
    else:
        with tempfile.TemporaryDirectory() as folder:
            print(json.dumps({"rows": trainer(folder)}))
