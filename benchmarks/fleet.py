"""How soon a trainer learns that 1,000 workers behind two levels of relay have a version."""

import contextlib
import multiprocessing
import statistics
import tempfile
import threading
import time
from multiprocessing.queues import SimpleQueue

import numpy as np

import inputs
import weightpulse
from measure import Row, machine, print_table
from streams import CROWD, HOSTS, metric, relaying

ELEMENTS, VERSIONS, LEAVES = 1 << 12, 10, 4


def host(url: str, number: int, commits: "SimpleQueue[tuple[str, float]]") -> None:
    def work(name: str) -> None:
        held = {"w": inputs.bf16(np.zeros(ELEMENTS, np.float32))}
        subscriber = weightpulse.Subscriber(url, held, name=name, threads=1)
        while True:
            if update := subscriber.fetch(timeout=600):
                update.commit()
                committed = time.time()
                commits.put((weightpulse.digest(held), committed))

    for worker in range(CROWD // HOSTS):
        threading.Thread(target=work, args=(f"{number}-{worker}",), daemon=True).start()
    threading.Event().wait()


def measure(folder: str, stack: contextlib.ExitStack) -> Row:
    rng = np.random.default_rng(0)
    master = inputs.master_weights(ELEMENTS, rng)
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["inputs", "measure", "streams"])
    commits: SimpleQueue[tuple[str, float]] = processes.SimpleQueue()
    publisher = stack.enter_context(weightpulse.Publisher(folder, dtype="bfloat16"))
    origin = stack.enter_context(relaying(folder))[1]
    middle = stack.enter_context(relaying(origin))[1]
    leaves = [stack.enter_context(relaying(middle))[1] for _ in range(LEAVES)]
    hosts = [
        processes.Process(target=host, args=(leaves[number % LEAVES], number, commits), daemon=True)
        for number in range(HOSTS)
    ]
    for each in hosts:
        each.start()

    def step() -> float:
        master[:] = inputs.updated(master, rng)
        published = publisher.publish({"w": master}, 0)
        done: list[tuple[str, float]] = []
        reading = threading.Thread(target=lambda: done.extend(commits.get() for _ in range(CROWD)))
        reading.start()
        if not publisher.wait_for(published.sequence, workers=CROWD, timeout=120):
            raise TimeoutError("a worker did not report")
        returned = time.time()
        reading.join()
        if {digest for digest, _ in done} != {published.digest}:
            raise AssertionError("a worker does not hold the trainer's weights")
        return returned - max(committed for _, committed in done)

    step()
    started, requests = time.monotonic(), metric(origin, "report_requests_total")
    delays = [step() for _ in range(VERSIONS)]
    rate = (metric(origin, "report_requests_total") - requests) / (time.monotonic() - started)
    hosts[0].kill()
    killed = time.monotonic()
    while len(publisher.workers()) > CROWD - CROWD // HOSTS:
        time.sleep(0.5)
    row = {
        "last commit to wait_for, median ms": 1000 * statistics.median(delays),
        "worst ms": 1000 * max(delays),
        "report requests at the origin per s": rate,
        "killed workers gone after s": time.monotonic() - killed,
        "workers left": len(publisher.workers()),
    }
    for each in hosts:
        each.kill()
    return row


if __name__ == "__main__":
    print(machine())
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as exits:
        print_table(f"{CROWD} workers behind {LEAVES} relays behind one", [measure(name, exits)])
