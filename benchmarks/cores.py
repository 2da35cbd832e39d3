"""How publishing, fetching and anchors speed up with threads, beside plain passes over memory."""

import argparse
import itertools
import os
import uuid
from collections.abc import Callable
from functools import partial

import weightpulse
from inputs import Weights, bf16, copy_of, synthetic
from measure import Row, best_times, machine, memcmp, memcpy, on_threads, print_table


def time_on(threads: int, old: Weights, new: Weights, rounds: int) -> dict[str, float]:
    twin = copy_of(old)
    patch = weightpulse.diff(old, new)
    sides = itertools.cycle([new, old])
    with weightpulse.Publisher(f"memory://{uuid.uuid4()}", threads=threads) as publisher:
        publisher.publish(old, 0)
        actions: dict[str, Callable[[], object]] = {
            "memcmp": partial(on_threads, threads, memcmp, old, twin),
            "memcpy": partial(on_threads, threads, memcpy, twin, old),
            "publish": lambda: publisher.publish(next(sides), 0),
            "prepare": partial(weightpulse.prepare, patch, twin, threads),
            "anchor": partial(weightpulse.anchor, new, threads),
        }
        return best_times(actions, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=2, help="of synthetic BF16")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    old, new = synthetic(int(arguments.gigabytes * 2**29), bf16, bf16)
    counts = [2**k for k in range(len(os.sched_getaffinity(0)).bit_length())]
    times = {threads: time_on(threads, old, new, arguments.rounds) for threads in counts}
    rows: list[Row] = [
        {"operation": name, "ms on 1 thread": 1000 * alone}
        | {f"speed-up on {threads}": alone / times[threads][name] for threads in counts[1:]}
        for name, alone in times[1].items()
    ]
    print(machine())
    print_table(f"{arguments.gigabytes:g} GiB of synthetic BF16", rows)


if __name__ == "__main__":
    main()
