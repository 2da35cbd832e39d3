"""Stall, pause and memory on a GPU, beside verl's method and our portable path.

The weights are synthetic, and so are the steps: 1% of the elements, anywhere, move by one value.
Every method's worker is compared with the trainer, bit for bit, after every step.
"""

import argparse
import contextlib
import functools
import statistics
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar
from unittest import mock

import torch

import weightpulse
from measure import Row, machine, print_table, timed, with_peak
from weightpulse._devices import handles

Result = TypeVar("Result")
Bits = dict[str, torch.Tensor]
# What the trainer calls, and what the worker calls, which returns the function for the pause.
Method = tuple[Callable[[], object], Callable[[], Callable[[], object]]]

ROWS, MOST_COLUMNS = 4096, 14336
STEPS = 3


class Run:
    def __init__(self, size: float, device: str) -> None:
        columns = min(MOST_COLUMNS, max(1, int(size / 2 / ROWS)))
        self.trainer = {
            f"layers.{n}.weight": (0.02 * torch.randn(ROWS, columns, device=device)).bfloat16()
            for n in range(max(1, round(size / 2 / ROWS / columns)))
        }
        self.worker = {name: tensor.clone() for name, tensor in self.trainer.items()}
        self.size = sum(tensor.nbytes for tensor in self.trainer.values())
        self._is_gpu = device == "cuda"

    def step(self) -> None:
        for bits in bits_of(self.trainer).values():
            bits += torch.rand(bits.shape, device=bits.device) < 0.01

    def timed(self, action: Callable[[], Result]) -> tuple[Result, float]:
        self._wait()
        result, seconds = timed(action)
        return result, seconds + timed(self._wait)[1]

    def in_use(self) -> int:
        """The GPU's memory as its driver counts it."""
        if not self._is_gpu:
            return 0
        self._wait()
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        return total - free

    def _wait(self) -> None:
        if self._is_gpu:
            torch.cuda.synchronize()


def bits_of(weights: Bits) -> Bits:
    return {name: tensor.view(-1).view(torch.int16) for name, tensor in weights.items()}


@contextlib.contextmanager
def ours(run: Run, has_backend: bool = True, **options: Any) -> Iterator[Method]:
    url = f"memory://{has_backend}{'-'.join(map(str, options.values()))}"
    with contextlib.ExitStack() as stack:
        if not has_backend:
            stack.enter_context(mock.patch.object(handles, "has_backend", return_value=False))
        publisher = stack.enter_context(weightpulse.Publisher(url, background=True, **options))
        publisher.publish(run.trainer, 0)
        publisher.flush()
        subscriber = weightpulse.Subscriber(url, run.worker)
        subscriber.sync()

        def fetch() -> Callable[[], object]:
            update = subscriber.fetch(timeout=60)
            assert update
            return update.commit

        def publish() -> Callable[[], object]:
            publisher.publish(run.trainer, 0)
            return publisher.flush

        yield publish, fetch


@contextlib.contextmanager
def verl(run: Run) -> Iterator[Method]:
    """Its steps in torch operations, with the snapshot on the GPU. It checks no weight."""
    trainer, worker = bits_of(run.trainer), bits_of(run.worker)
    snapshot = {name: bits.clone() for name, bits in trainer.items()}
    sent: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}

    def publish() -> None:
        for name, bits in trainer.items():
            positions = (bits != snapshot[name]).nonzero().view(-1)
            values = bits[positions]
            snapshot[name].index_copy_(0, positions, values)
            sent[name] = positions.int().cpu(), values.cpu()

    def fetch() -> Callable[[], object]:
        lists = {
            name: (positions.to(worker[name].device).long(), values.to(worker[name].device))
            for name, (positions, values) in sent.items()
        }
        return lambda: [worker[name].index_copy_(0, *each) for name, each in lists.items()]

    yield publish, fetch


def measure(run: Run, name: str, method: Method, fixed: int) -> Row:
    publish, fetch = method
    steps = []
    for _ in range(STEPS):
        run.step()
        finish, stall = run.timed(publish)
        if callable(finish):
            finish()
        before = run.in_use()
        (commit, fetching), on_host = with_peak(functools.partial(run.timed, fetch))
        on_gpu = run.in_use() - before + fixed
        steps.append((stall, fetching, run.timed(commit)[1], on_gpu, on_host))
        del commit
        worker = bits_of(run.worker)
        assert all(torch.equal(bits, worker[n]) for n, bits in bits_of(run.trainer).items()), name
    stalls, fetches, pauses, on_gpus, on_hosts = zip(*steps, strict=True)
    return {
        "method": name,
        "stall, ms": 1000 * statistics.median(stalls),
        "fetch, ms": 1000 * statistics.median(fetches),
        "pause, ms": 1000 * statistics.median(pauses),
        "worker's extra GPU memory, %": 100 * max(on_gpus) / run.size,
        "on the host, %": 100 * max(on_hosts) / run.size,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=14)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu: a dry run")
    arguments = parser.parse_args()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.exit(1, "torch finds no GPU\n")
    run = Run(1e9 * arguments.gigabytes, arguments.device)
    # The backend's fixed buffers count as a worker's extra memory.
    before = run.in_use()
    if arguments.device == "cuda" and not handles.has_backend(0):
        parser.exit(1, "the CUDA backend does not work here\n")
    fixed = run.in_use() - before
    methods = {
        "verl's method": verl(run),
        "snapshot on the GPU": ours(run, diff_on_device=True),
        "snapshot on the GPU, absolute": ours(run, diff_on_device=True, codec="absolute"),
        "pinned snapshot": ours(run, diff_on_device=False),
        "portable path": ours(run, has_backend=False),
    }
    where = torch.cuda.get_device_name() if arguments.device == "cuda" else "no GPU"
    print(f"{where}; {machine()}")
    rows = []
    for name, method in methods.items():
        with method as calls:
            rows.append(measure(run, name, calls, fixed if "snapshot" in name else 0))
        del calls
        print(rows[-1], file=sys.stderr)  # In case a time limit ends the run.
    print_table(f"{run.size / 1e9:.3g} GB of synthetic BF16, 1% changed", rows)
    print("\nTargets for an H100 at 14 GB: stall 150 ms, pause 20 ms, extra memory 5%.")


if __name__ == "__main__":
    main()
