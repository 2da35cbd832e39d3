"""A real trainer and worker that take turns, across a link that the kernel limits.

Run it inside `unshare --net`. The worker gets a namespace of its own, joined by a veth pair with a
token-bucket filter. Prompts and rollouts are tiny, and go through a pipe.
"""

import json
import pickle
import random
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any

import torch
from transformers import AutoTokenizer

import weightpulse
from grpo import train_step
from language import Run, load, make_optimizer, sample, sha256, weights_of

TRAINER = "10.78.0.1"
DENSE_PORT, STREAM_PORT = 8421, 8420
STEPS = 3
# In Mbit/s. None leaves the link open, which measures the cost of everything but the wire.
RATES: dict[str, list[float | None]] = {
    "patches": [None, 0.5, 2, 8, 250, 1000],
    "dense": [None, 250, 1000, 4000],
}


def run(*commands: str) -> None:
    for command in commands:
        subprocess.run(command.split(), check=True)


def send(pipe: IO[bytes], value: object) -> None:
    pickle.dump(value, pipe)
    pipe.flush()


def raw(tensor: torch.Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data


def worker() -> None:
    orders, replies = sys.stdin.buffer, sys.stdout.buffer
    send(replies, "in its namespace")
    pickle.load(orders)
    run("ip address add 10.78.0.2/24 dev worker", "ip link set worker up")
    tokenizer, policy = AutoTokenizer.from_pretrained(Run.model), load(Run.model, torch.bfloat16)
    held, rng = weights_of(policy), random.Random(Run.seed)
    torch.manual_seed(Run.seed)
    subscriber = weightpulse.Subscriber(f"http://{TRAINER}:{STREAM_PORT}", held)
    with socket.create_connection((TRAINER, DENSE_PORT)) as connection:
        while method := pickle.load(orders):
            if method == "dense":
                for tensor in held.values():
                    connection.recv_into(raw(tensor), flags=socket.MSG_WAITALL)
            else:
                subscriber.sync()
            send(replies, "synced")
            send(replies, sample(policy, tokenizer, rng))
            send(replies, sha256(held))


def limit(rate: float | None) -> None:
    # The bucket holds a millisecond, or two packets, so that idle time buys no head start.
    shape = f"tbf rate {rate}mbit burst {max(3200, int(125 * rate))} limit 8m" if rate else "pfifo"
    run(f"tc qdisc replace dev trainer root {shape}")


def trainer(url: str) -> list[dict[str, Any]]:
    command = ["unshare", "--net", sys.executable, __file__, "worker"]
    child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    orders, replies = child.stdin, child.stdout
    assert orders
    assert replies
    pickle.load(replies)
    run(
        f"ip link add trainer type veth peer name worker netns {child.pid}",
        f"ip address add {TRAINER}/24 dev trainer",
        "ip link set trainer up",
    )
    model = load(Run.model, torch.float32)
    master, optimizer = weights_of(model), make_optimizer(model, Run())
    rows = []
    with (
        weightpulse.Publisher(url, dtype="bfloat16") as publisher,
        weightpulse.Server(url, host=TRAINER, port=STREAM_PORT),
        socket.create_server((TRAINER, DENSE_PORT)) as listener,
        ThreadPoolExecutor(1) as sender,
    ):
        send(orders, "linked")
        connection, _ = listener.accept()

        def step(method: str) -> dict[str, float]:
            started = time.perf_counter()
            if method == "dense":
                send(orders, method)
                # One tensor is cast while the one before is on the wire.
                sends = [
                    sender.submit(connection.sendall, raw(t.bfloat16())) for t in master.values()
                ]
                size = sum(2 * tensor.numel() for tensor in master.values())
                sends[-1].result()
            else:
                size = publisher.publish(master, 0).bytes
                send(orders, method)
            pickle.load(replies)
            synced = time.perf_counter()
            group = pickle.load(replies)
            rolled_out = time.perf_counter()
            if pickle.load(replies) != sha256({name: t.bfloat16() for name, t in master.items()}):
                raise AssertionError("the worker differs from the trainer")
            checked = time.perf_counter()
            train_step(model, optimizer, [group])
            work = time.perf_counter() - checked + rolled_out - synced
            return {"bytes": size, "sync": synced - started, "work": work}

        for _ in range(2):
            step("patches")
        for method, rates in RATES.items():
            for rate in rates:
                limit(rate)
                steps = [step(method) for _ in range(STEPS)]
                means = {key: sum(each[key] for each in steps) / STEPS for key in steps[0]}
                rows.append({"method": method, "mbit": rate, **means})
        send(orders, None)
        child.wait()
    return rows


if __name__ == "__main__":
    if sys.argv[1:] == ["worker"]:
        worker()
    else:
        with tempfile.TemporaryDirectory() as folder:
            print(json.dumps({"rows": trainer(folder)}))
