"""What it costs to start a stream, to keep tags and to roll back, on the demo's real steps."""

import argparse
import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import inputs
import weightpulse
from cable import ISOLATED, WORKER, TrainerEnd, worker_end
from inputs import DEMO, Array, Weights, copy_of, lanes
from measure import Row, machine, memcmp, print_table
from streams import Metered
from support.s3 import KEYS, running_seaweedfs

ROUNDS = 5


class Replay:
    """The demo's run. Past its last step, the same changes are added again, in the same order."""

    def __init__(self, steps: int = DEMO.steps) -> None:
        self.start = DEMO.checkpoint(DEMO.steps)
        self._first = inputs.load(self.start)
        self._changes: list[dict[str, tuple[Array, Array]]] = []
        held, before = copy_of(self._first), copy_of(self._first)
        subscriber = weightpulse.Subscriber(self.start.with_name("stream"), held)
        for step in range(1, steps + 1):
            subscriber.sync(step=step)
            self._changes.append({})
            for name, array in held.items():
                at = np.flatnonzero(lanes(array) != lanes(before[name]))
                old, new = before[name].reshape(-1), array.reshape(-1)
                self._changes[-1][name] = (
                    at,
                    new[at].astype(np.float32) - old[at].astype(np.float32),
                )
                old[at] = new[at]

    def steps(self) -> Iterator[tuple[int, Weights]]:
        """Yield each step from 0, with weights that change in place."""
        weights = copy_of(self._first)
        yield 0, weights
        for step, changes in enumerate(itertools.cycle(self._changes), 1):
            for name, (at, change) in changes.items():
                flat = weights[name].reshape(-1)
                flat[at] = flat[at].astype(np.float32) + change
            yield step, weights


def stored(folder: Path, pattern: str = "**/*") -> int:
    return sum(path.stat().st_size for path in folder.glob(pattern) if path.is_file())


def long_run(replay: Replay, folder: Path) -> list[Row]:
    uplink, rows, patches = Metered(folder), [], 0
    with weightpulse.Publisher(uplink, start_from=replay.start, background=False) as publisher:
        for step, weights in itertools.islice(replay.steps(), 1, 501):
            published = publisher.publish(weights, step)
            patches += published.bytes
            if step == 3:
                rows.append(
                    row(
                        "kB stored beyond the first three patches", (stored(folder) - patches) / 1e3
                    )
                )
            if step % 64 == 0:
                weightpulse.merge(folder, start_from=replay.start)
    held = inputs.load(replay.start)
    weightpulse.Subscriber(folder, held).sync()
    if not memcmp(held, weights):
        raise AssertionError("a worker with the checkpoint does not reach the trainer's weights")
    return [
        *rows,
        row(
            "dense bytes / the trainer's link, 500 steps",
            500 * published.dense_bytes / sum(uplink.sizes),
        ),
    ]


def tags(replay: Replay, folder: Path) -> list[Row]:
    sizes, digests = [], []
    with weightpulse.Publisher(folder) as publisher:
        for step, weights in itertools.islice(replay.steps(), 100):
            published = publisher.publish(weights, step)
            sizes.append(published.bytes)
            digests.append(published.digest)
            if step % 11 == 0:
                weightpulse.tag(folder, f"step{step}")
    kept = stored(folder, "objects/8*") + stored(folder, "tags/*") + stored(folder, "moves/*")
    follower = weightpulse.Subscriber(folder, weights, tag="live")
    for step in (30, 28):
        weightpulse.tag(folder, "live", step=step, force=True)
        downloaded = follower.sync().bytes
    if weightpulse.digest(weights) != digests[28]:
        raise AssertionError("the follower does not hold the tag's weights")
    return [
        row("ten tags within 100 steps / an anchor", kept / sizes[0]),
        row(
            "a tag that moves back two steps / a patch", downloaded / statistics.mean(sizes[29:31])
        ),
    ]


def row(figure: str, value: float) -> Row:
    return {"figure": figure, "value": value}


def use_s3(endpoint: str) -> None:
    os.environ.update(
        AWS_ENDPOINT_URL=endpoint, AWS_ACCESS_KEY_ID=KEYS[0], AWS_SECRET_ACCESS_KEY=KEYS[1]
    )


def worker() -> None:
    """Has the checkpoint, and the store on its own side of the link."""
    trainer = worker_end()
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    first = inputs.load(DEMO.checkpoint(DEMO.steps))
    with (
        tempfile.TemporaryDirectory() as name,
        running_seaweedfs(Path(name), "0.0.0.0") as endpoint,
    ):
        use_s3(endpoint)
        trainer.send(endpoint.replace("127.0.0.1", WORKER))
        url = None
        while order := trainer.receive():
            if url != order[0]:
                subscriber = weightpulse.Subscriber(order[0], held := copy_of(first))
            url, step, timeout = order
            trainer.send("waiting")
            while not subscriber.version or subscriber.version.step < step:
                if update := subscriber.fetch(timeout):
                    update.commit()
                elif not timeout:
                    time.sleep(0.01)
            trainer.send((time.monotonic(), weightpulse.digest(held)))


def trainer() -> list[Row]:
    """A round starts a new stream, and then times steps during its anchor's upload and after it."""
    replay, rows = Replay(8), []
    with TrainerEnd(__file__, "--end=worker") as other:
        use_s3(other.receive())
        other.limit(100)

        def timed(
            url: str,
            publisher: weightpulse.Publisher,
            batch: list[tuple[int, Weights]],
            timeout: float,
        ) -> float:
            other.send((url, batch[-1][0], timeout))
            other.receive()
            time.sleep(random.uniform(0.1, 0.6))  # Any moment between two of the worker's polls.
            started = time.monotonic()
            digests = [publisher.publish(weights, step).digest for step, weights in batch]
            ended, digest = other.receive()
            if digest != digests[-1]:
                raise AssertionError("the worker does not hold the trainer's weights")
            return float(ended - started)

        for polls, timeout in [("twice a second, by default", 60), ("every 10 ms", 0)]:
            times: dict[str, list[float]] = {
                "first": [],
                "first, start_from": [],
                "beside the anchor": [],
                "usual": [],
            }
            for index in range(ROUNDS):
                url, steps = f"s3://runs/{timeout}-{index}", replay.steps()
                opening = [(step, copy_of(weights)) for step, weights in itertools.islice(steps, 2)]
                with weightpulse.Publisher(f"{url}s", start_from=replay.start) as publisher:
                    times["first, start_from"].append(
                        timed(f"{url}s", publisher, opening[1:], timeout)
                    )
                with weightpulse.Publisher(url) as publisher:
                    times["first"].append(timed(url, publisher, opening, timeout))
                    time.sleep(3)
                    for name in ("beside the anchor", "usual"):
                        times[name] += [
                            timed(url, publisher, [next(steps)], timeout) for _ in range(3)
                        ]
                        publisher.flush()
            medians = {name: statistics.median(each) for name, each in times.items()}
            usual = medians.pop("usual")
            rows.append(
                {"the worker polls": polls, "usual step, ms": 1000 * usual}
                | {f"{name} / usual": each / usual for name, each in medians.items()}
            )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--end", choices=["trainer", "worker"], help=argparse.SUPPRESS)
    end = parser.parse_args().end
    if end:
        worker() if end == "worker" else print(json.dumps(trainer()))
        return
    print(machine())
    replay = Replay()
    with tempfile.TemporaryDirectory() as name:
        print_table(
            DEMO.name, long_run(replay, Path(name, "long")) + tags(replay, Path(name, "tags"))
        )
    timings = subprocess.check_output([*ISOLATED, sys.executable, __file__, "--end=trainer"])
    print_table(
        "Until a worker with the checkpoint holds a step, over 0.1 Gbit/s", json.loads(timings)
    )


if __name__ == "__main__":
    main()
