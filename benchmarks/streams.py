"""What a stream costs over 500 steps, and how a relay copes with many workers. All synthetic."""

import contextlib
import json
import multiprocessing
import os
import re
import statistics
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.queues import SimpleQueue
from multiprocessing.synchronize import Barrier
from pathlib import Path

import numpy as np

import inputs
import weightpulse
from inputs import CLI, bf16
from measure import Row, machine, memcmp, print_table, resident, timed

STEPS = 500
WORKERS = 200
CROWD, HOSTS = 1000, 20


class Metered:
    """A directory store that counts the bytes that cross to it."""

    def __init__(self, folder: Path) -> None:
        self.inner = weightpulse.open_store(folder)
        self.sizes: list[int] = []

    def get(self, key: str, offset: int = 0, length: int | None = None) -> bytes | None:
        data = self.inner.get(key, offset, length)
        self.sizes.append(len(data or b""))
        return data

    def _counted(self, chunks: Iterable[bytes]) -> Sequence[bytes]:
        data = b"".join(chunks)
        self.sizes.append(len(data))
        return [data]

    def put(self, key: str, chunks: Iterable[bytes]) -> None:
        self.inner.put(key, self._counted(chunks))

    def create(self, key: str, chunks: Iterable[bytes]) -> bool:
        return self.inner.create(key, self._counted(chunks))

    def remove(self, key: str) -> None:
        self.inner.remove(key)

    def list(self, folder: str) -> Sequence[str]:
        return self.inner.list(folder)


class Distant(Metered):
    """A directory store that takes 100 ms to answer."""

    def get(self, key: str, offset: int = 0, length: int | None = None) -> bytes | None:
        time.sleep(0.1)
        return super().get(key, offset, length)


@contextlib.contextmanager
def relaying(upstream: str) -> Iterator[tuple[int, str]]:
    """Yield the process id and the URL of a relay."""
    command = [str(CLI), "serve", upstream, "--port=0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as relay:
        try:
            assert relay.stdout
            yield relay.pid, json.loads(relay.stdout.readline())["url"]
        finally:
            relay.terminate()


def metric(url: str, name: str) -> int:
    with urllib.request.urlopen(f"{url}/metrics") as reply:
        return int(re.findall(rf"\nweightpulse_{name} (\d+)", reply.read().decode())[0])


def traffic(folder: Path, *, with_merge: bool) -> Row:
    rng = np.random.default_rng(0)
    master = inputs.master_weights(inputs.TILE, rng)
    noise = inputs.updated(np.zeros_like(master), rng)
    uplink, worst_join, most_stored = Metered(folder), 0, 0
    # The run takes seconds, so a grace period of minutes would hide what pruning does.
    with weightpulse.Publisher(
        uplink, dtype="bfloat16", background=False, retention=weightpulse.Retention(grace=0)
    ) as publisher:
        dense = publisher.publish({"w": master}, 0).dense_bytes
        uplink.sizes.clear()
        for step in range(1, STEPS + 1):
            master += np.roll(noise, rng.integers(noise.size))
            publisher.publish({"w": master}, step)
            worst_join = max(worst_join, weightpulse.inspect(folder).join_bytes)
            most_stored = max(
                most_stored, sum(entry.stat().st_size for entry in (folder / "objects").iterdir())
            )
            if with_merge and step % 8 == 0:
                weightpulse.merge(folder)
    held = {"w": bf16(np.zeros_like(master))}
    weightpulse.Subscriber(folder, held).sync()
    if not memcmp(held, {"w": bf16(master)}):
        raise AssertionError("a new worker does not reach the trainer's weights")
    return {
        "merge": with_merge,
        "dense / trainer's link": STEPS * dense / sum(uplink.sizes),
        "worst join / dense": worst_join / dense,
        "most stored / dense": most_stored / dense,
    }


def fan_out(folder: Path, versions: int = 120) -> list[Row]:
    rng = np.random.default_rng(0)
    master = inputs.master_weights(1 << 18, rng)
    helds = [{"w": bf16(np.zeros_like(master))} for _ in range(WORKERS)]
    rows, waits = [], []

    def follow(subscriber: weightpulse.Subscriber) -> float:
        update = subscriber.fetch(timeout=60)
        if update is None:
            raise TimeoutError("a worker heard of no version")
        update.commit()
        return time.time() - update.version.time

    with (
        weightpulse.Publisher(folder, dtype="bfloat16") as publisher,
        weightpulse.Server(folder) as origin,
        relaying(origin.url) as (relay, url),
        ThreadPoolExecutor(WORKERS) as pool,
    ):
        subscribers = [weightpulse.Subscriber(url, held) for held in helds]
        for step in range(versions):
            waiting = [pool.submit(follow, subscriber) for subscriber in subscribers]
            while metric(url, "waiting_subscribers") < WORKERS:
                time.sleep(0.01)
            master = inputs.updated(master, rng)
            publisher.publish({"w": master}, step)
            waits.append(max(future.result() for future in waiting))
            if (step + 1) % (versions // 3) == 0:
                rows.append(
                    {
                        "versions": step + 1,
                        "objects": len(list((folder / "objects").iterdir())),
                        "upstream downloads": metric(url, "upstream_reads_total"),
                        "relay MB": resident(process=relay) / 1e6,
                        "commit to last worker, median ms": 1000 * statistics.median(waits),
                    }
                )
    if not all(memcmp(held, {"w": bf16(master)}) for held in helds):
        raise AssertionError("a worker does not hold the trainer's weights")
    return rows


def host(url: str, size: int, turn: Barrier, digests: "SimpleQueue[set[str]]") -> None:
    """Some of the crowd. They sync at two turns, and wait for the others after each."""
    helds = [{"w": bf16(np.zeros(size, np.float32))} for _ in range(CROWD // HOSTS)]
    subscribers = [weightpulse.Subscriber(url, held) for held in helds]
    with ThreadPoolExecutor(len(helds)) as pool:
        for _ in range(2):
            turn.wait()
            list(pool.map(lambda subscriber: subscriber.sync(60), subscribers))
            turn.wait()
    digests.put({weightpulse.digest(held) for held in helds})


def processor_seconds(process: int) -> float:
    ticks = Path(f"/proc/{process}/stat").read_text().split()[13:15]
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")


def catch_up(folder: Path, *, with_catalog: bool) -> Row:
    rng = np.random.default_rng(0)
    master = inputs.master_weights(1 << 15, rng)
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["inputs", "measure"])
    turn, digests = processes.Barrier(HOSTS + 1, timeout=120), processes.SimpleQueue()
    with (
        weightpulse.Publisher(folder, dtype="bfloat16") as publisher,
        weightpulse.Server(Distant(folder)) as origin,
        relaying(origin.url) as (relay, url),
    ):

        def publish(steps: int) -> None:
            for _ in range(steps):
                master[:] = inputs.updated(master, rng)
                publisher.publish({"w": master}, 0)
            while weightpulse.open_store(url).get("head") != (folder / "head").read_bytes():
                time.sleep(0.01)

        publish(2)
        if with_catalog:
            weightpulse.merge(folder, anchor=True)
        for _ in range(HOSTS):
            processes.Process(
                target=host, args=(url, master.size, turn, digests), daemon=True
            ).start()
        turn.wait()
        turn.wait()
        publish(6)
        busy = processor_seconds(relay)
        _, seconds = timed(lambda: (turn.wait(), turn.wait()))
        busy = processor_seconds(relay) - busy
    if any(digests.get() != {weightpulse.digest({"w": bf16(master)})} for _ in range(HOSTS)):
        raise AssertionError("a worker does not hold the trainer's weights")
    return {"catalog": with_catalog, "all current, s": seconds, "relay's processor time, s": busy}


def main() -> None:
    print(machine())
    with tempfile.TemporaryDirectory() as name:
        rows = [traffic(Path(name, str(merging)), with_merge=merging) for merging in (False, True)]
        print_table(f"{STEPS} steps of a 17 MB model", rows)
        print_table(
            f"{WORKERS} workers of a 0.5 MB model behind one relay", fan_out(Path(name, "relayed"))
        )
        rows = [catch_up(Path(name, f"crowd{has}"), with_catalog=has) for has in (False, True)]
        print_table(f"{CROWD} workers, six versions behind, over a 100 ms upstream", rows)


if __name__ == "__main__":
    main()
