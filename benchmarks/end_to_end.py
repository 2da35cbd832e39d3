"""The time from the trainer's call to the worker's commit, across real links, beside the peers."""

import argparse
import json
import mmap
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import inputs
import weightpulse
from cable import ISOLATED, TRAINER, TrainerEnd, worker_end
from chart import draw
from inputs import Weights, copy_of, count_changes, size_of
from measure import Row, machine, memcmp, memcpy, print_table
from methods import METHODS, DenseCopy, Message, Method, Weightpulse

SHARED = "shared memory"
# In Mbit/s.
LINKS = {"0.1 Gbit/s": 100, "1 Gbit/s": 1000, "10 Gbit/s": 10_000, SHARED: None}
PEER_PORT, STREAM_PORTS = 8419, {"relative": 8420, "absolute": 8421}


def take_core(index: int) -> None:
    os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[index]})


class Channel:
    """Carries a peer's messages, each as soon as it is packed, into a buffer that stays warm.

    Through shared memory the buffer is the trainer's too, and the socket carries only lengths.
    """

    def __init__(self, connection: socket.socket, file: Path) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._connection = connection
        with file.open("r+b") as opened:
            self._buffer = memoryview(mmap.mmap(opened.fileno(), 0))
        self._sender = ThreadPoolExecutor(1)

    def send(self, messages: Iterator[Message], link: str) -> int:
        size, sends = 0, []
        for message in messages:
            length = len(message).to_bytes(8, "little")
            if link == SHARED:
                self._buffer[size : size + len(message)] = message
                self._connection.sendall(length)
            else:
                sends.append(self._sender.submit(self._send, length, message))
            size += len(message)
        for each in sends:
            each.result()
        return size

    def _send(self, length: bytes, message: Message) -> None:
        self._connection.sendall(length, socket.MSG_MORE if message else 0)
        self._connection.sendall(message)

    def receive(self, link: str) -> Iterator[Message]:
        rest = self._buffer
        while True:
            length = int.from_bytes(self._connection.recv(8, socket.MSG_WAITALL), "little")
            message, rest = rest[:length], rest[length:]
            if length and link != SHARED:
                self._connection.recv_into(message, flags=socket.MSG_WAITALL)
            yield message


def worker(pair: list[Path], folder: Path) -> None:
    trainer = worker_end()
    take_core(-1)
    sides = [inputs.load(path) for path in pair]
    held = copy_of(sides[0])
    trainer.receive()
    channel = Channel(socket.create_connection((TRAINER, PEER_PORT)), folder / "buffer")
    subscribers: dict[tuple[str, bool], weightpulse.Subscriber] = {}
    while order := trainer.receive():
        index, link, side = order
        method = METHODS[index]
        memcpy(held, sides[1 - side])
        if isinstance(method, Weightpulse):
            served = f"http://{TRAINER}:{STREAM_PORTS[method.codec]}"
            url = folder / method.codec if link == SHARED else served
            if (key := (method.codec, link == SHARED)) not in subscribers:
                subscribers[key] = weightpulse.Subscriber(url, held, threads=1)
            subscribers[key].sync()
            trainer.send("waiting")
            update = subscribers[key].fetch(timeout=600)
            assert update
            update.commit()
        else:
            trainer.send("waiting")
            method.prepare(channel.receive(link), held)()
        trainer.send((time.monotonic(), memcmp(held, sides[side])))


class Trainer:
    """Each step goes from one checkpoint of the pair to the other."""

    def __init__(self, pair: list[Path], stack: ExitStack) -> None:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")))
        self.worker = stack.enter_context(
            TrainerEnd(__file__, "--pair", *pair, f"--worker={folder}")
        )
        take_core(0)
        self.sides: list[Weights] = [inputs.load(path) for path in pair]
        self._publishers = {}
        for method in METHODS:
            if isinstance(method, Weightpulse):
                url, port = folder / method.codec, STREAM_PORTS[method.codec]
                publisher = weightpulse.Publisher(url, codec=method.codec, threads=1)
                self._publishers[method] = stack.enter_context(publisher)
                publisher.publish(self.sides[0], 0)
                stack.enter_context(weightpulse.Server(url, host=TRAINER, port=port, public=True))
        with (folder / "buffer").open("wb") as buffer:
            buffer.truncate(5 * size_of(self.sides[0]) + 2**20)
        with socket.create_server((TRAINER, PEER_PORT)) as listener:
            self.worker.send("listening")
            self._channel = Channel(listener.accept()[0], folder / "buffer")

    def step(self, method: Method, link: str, side: int) -> tuple[float, int]:
        self.worker.send((METHODS.index(method), link, side))
        self.worker.receive()
        time.sleep(0.1)  # The worker's request reaches the server first.
        started = time.monotonic()
        if isinstance(method, Weightpulse):
            size = self._publishers[method].publish(self.sides[side], 0).bytes
        else:
            size = self._channel.send(method.encode(self.sides[1 - side], self.sides[side]), link)
        ended, is_exact = self.worker.receive()
        if not is_exact:
            raise AssertionError(f"{method.name} did not reproduce the weights")
        return ended - started, size


def measure(pair: list[Path], rounds: int) -> list[Row]:
    rows: dict[Method, Row] = {method: {"method": method.name} for method in METHODS}
    with ExitStack() as stack:
        trainer = Trainer(pair, stack)
        for method in METHODS:  # A first step touches every buffer.
            trainer.step(method, SHARED, 1)
            trainer.step(method, SHARED, 0)
        for link, mbit in reversed(LINKS.items()):
            trainer.worker.limit(mbit)
            times: dict[Method, list[float]] = {method: [] for method in METHODS}
            for _ in range(rounds):
                for method in METHODS:
                    if isinstance(method, DenseCopy) and times[method] and times[method][0] > 2:
                        continue  # The link alone sets such a time.
                    step = partial(trainer.step, method, link)
                    seconds, rows[method]["bytes"] = step(1)
                    times[method].append(seconds)
                    if isinstance(method, Weightpulse):
                        step(0)
            for method, row in rows.items():
                row[link] = 1000 * statistics.median(times[method])
    return [{key: row[key] for key in ("method", "bytes", *LINKS)} for row in rows.values()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pair", nargs=2, type=Path, metavar=("OLD", "NEW"), help="your own step")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--out", type=Path, default=inputs.OUT, help="for sync.json and chart.png")
    parser.add_argument("--trainer", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--worker", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        worker(arguments.pair, arguments.worker)
        return
    if arguments.trainer:
        print(json.dumps(measure(arguments.pair, arguments.rounds)))
        return
    arguments.out.mkdir(parents=True, exist_ok=True)
    pairs = (
        {"Your pair": arguments.pair}
        if arguments.pair
        else {run.name: [run.checkpoint(1), run.checkpoint(0)] for run in inputs.RUNS}
    )
    print(machine())
    tables = {}
    for name, pair in pairs.items():
        old, new = map(inputs.load, pair)
        share = count_changes(old, new) / sum(array.size for array in new.values())
        title = f"{name}, {size_of(new) / 1e6:,.0f} MB, {share:.2%} changed"
        # Freed memory is kept, so that no method pays a page fault for its scratch buffers.
        warm = ["MALLOC_MMAP_MAX_=0", "MALLOC_TRIM_THRESHOLD_=8000000000", "OMP_NUM_THREADS=1"]
        options = ["--trainer", f"--rounds={arguments.rounds}", "--pair", *pair]
        command = [*ISOLATED, *warm, sys.executable, __file__, *options]
        tables[title] = json.loads(subprocess.check_output(command))
        print_table(f"{title}: ms from publish to commit", tables[title])
    (arguments.out / "sync.json").write_text(json.dumps(tables, indent=1))
    draw(tables, list(LINKS), arguments.out / "chart.png")


if __name__ == "__main__":
    main()
