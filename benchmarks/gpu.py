"""Stall, fetch and pause on a GPU, beside verl's method and the hardware's limits.

The weights are random, in the shape of Qwen3-8B with as many layers as fit the size. The steps are
synthetic: 1% of the elements, anywhere, move by one value. Every method's worker is compared with
the trainer, bit for bit, after every commit.
"""

import argparse
import contextlib
import functools
import re
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar
from unittest import mock

import torch

import weightpulse
from measure import Row, machine, print_table, timed, with_peak
from weightpulse._devices import handles

Result = TypeVar("Result")
Bits = dict[str, torch.Tensor]

STREAM = "memory://benchmark"
ROUNDS = 3
FAR_BEHIND = 5


def qwen3_shapes(size: float) -> dict[str, tuple[int, ...]]:
    """Below the size of one layer and the embeddings, every width shrinks."""
    shrink = next(n for n in (1, 4, 16, 64, 256) if 2.9e9 / n**2 <= size or n == 256)
    width, shared, inner, words = (n // shrink for n in (4096, 1024, 12288, 151936))
    layer: dict[str, tuple[int, ...]] = {
        "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
        "self_attn.q_norm": (128,),
        "self_attn.k_norm": (128,),
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (shared, width),
        "self_attn.v_proj": (shared, width),
        "self_attn.o_proj": (width, width),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    count = round((size / 2 - 2 * words * width) / (width * (2 * width + 2 * shared + 3 * inner)))
    shapes = {f"model.layers.{n}.{k}": v for n in range(max(1, count)) for k, v in layer.items()}
    ends = {"model.embed_tokens": (words, width), "model.norm": (width,), "lm_head": (words, width)}
    return {f"{name}.weight": shape for name, shape in (shapes | ends).items()}


class Run:
    def __init__(self, size: float, device: str) -> None:
        self.trainer = {
            name: (0.02 * torch.randn(shape, device=device)).bfloat16()
            for name, shape in qwen3_shapes(size).items()
        }
        self.worker = {name: tensor.clone() for name, tensor in self.trainer.items()}
        self.size = sum(tensor.nbytes for tensor in self.trainer.values())
        self.is_gpu = device == "cuda"

    def step(self) -> None:
        for bits in bits_of(self.trainer).values():
            bits += torch.rand(bits.shape, device=bits.device) < 0.01

    def check(self) -> None:
        worker = bits_of(self.worker)
        assert all(torch.equal(bits, worker[name]) for name, bits in bits_of(self.trainer).items())

    def timed(self, action: Callable[[], Result]) -> tuple[Result, float]:
        """The time includes whatever the action leaves on the caller's stream."""
        self._wait()
        result, seconds = timed(action)
        return result, seconds + timed(self._wait)[1]

    def in_use(self) -> int:
        """The GPU's memory as its driver counts it."""
        if not self.is_gpu:
            return 0
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        return total - free

    def _wait(self) -> None:
        if self.is_gpu:
            torch.cuda.current_stream().synchronize()


def bits_of(weights: Bits) -> Bits:
    return {name: tensor.view(-1).view(torch.int16) for name, tensor in weights.items()}


@dataclass
class Method:
    publish: Callable[[], object]
    flush: Callable[[], object]
    fetch: Callable[[], Callable[[], object]]  # It returns the function for the pause.


@contextlib.contextmanager
def ours(run: Run, has_backend: bool = True, **options: Any) -> Iterator[Method]:
    with contextlib.ExitStack() as stack:
        if not has_backend:
            stack.enter_context(mock.patch.object(handles, "has_backend", return_value=False))
        publisher = stack.enter_context(weightpulse.Publisher(STREAM, background=True, **options))
        publisher.publish(run.trainer, 0)
        publisher.flush()
        subscriber = weightpulse.Subscriber(STREAM, run.worker)
        subscriber.sync()

        def fetch() -> Callable[[], object]:
            update = subscriber.fetch(timeout=60)
            assert update
            return update.commit

        yield Method(lambda: publisher.publish(run.trainer, 0), publisher.flush, fetch)


@contextlib.contextmanager
def verl(run: Run) -> Iterator[Method]:
    """Its steps in torch operations, with the snapshot on the GPU. It checks no weight."""
    trainer, worker = bits_of(run.trainer), bits_of(run.worker)
    snapshot = {name: bits.clone() for name, bits in trainer.items()}
    sent: list[tuple[torch.Tensor, torch.Tensor, torch.Tensor]] = []

    def publish() -> None:
        for name, bits in trainer.items():
            positions = (bits != snapshot[name]).nonzero().view(-1)
            values = bits[positions]
            snapshot[name].index_copy_(0, positions, values)
            sent.append((worker[name], positions.int().cpu(), values.cpu()))

    def fetch() -> Callable[[], object]:
        lists = [(to, at.to(to.device).long(), values.to(to.device)) for to, at, values in sent]
        sent.clear()
        return lambda: [to.index_copy_(0, at, values) for to, at, values in lists]

    yield Method(publish, lambda: None, fetch)


def measure(run: Run, name: str, method: Method) -> list[Row]:
    rows = []
    for behind in (1, FAR_BEHIND):
        stalls, flushes, fetches, pauses, on_gpus, on_hosts = [], [], [], [], [], []
        for _ in range(ROUNDS):
            for _ in range(behind):
                run.step()
                stalls.append(run.timed(method.publish)[1])
                flushes.append(timed(method.flush)[1])
            before = run.in_use()
            (commit, fetching), on_host = with_peak(functools.partial(run.timed, method.fetch))
            on_gpus.append(run.in_use() - before)
            fetches.append(fetching)
            on_hosts.append(on_host)
            pauses.append(run.timed(commit)[1])
            del commit
            run.check()
        rows.append(
            {
                "method": name,
                "behind": behind,
                "stall, ms": 1000 * statistics.median(stalls),
                "then stored, ms": 1000 * statistics.median(flushes),
                "fetch, ms": 1000 * statistics.median(fetches),
                "pause, ms": 1000 * statistics.median(pauses),
                "worker's GPU, %": 100 * max(on_gpus) / run.size,
                "host, %": 100 * max(on_hosts) / run.size,
            }
        )
        print(rows[-1], file=sys.stderr)  # In case a time limit ends the run.
    return rows


def limits(run: Run) -> list[Row]:
    """A copy on the GPU moves as many bytes as a comparison reads."""
    target = max(run.worker.values(), key=torch.numel)
    kept, pinned = target.clone(), target.cpu().pin_memory() if run.is_gpu else target.clone()
    copies = {"a copy on the GPU": kept, "a copy over the bus, from pinned memory": pinned}
    return [
        {
            "limit": name,
            "ms": 1000
            * min(run.timed(functools.partial(target.copy_, source))[1] for _ in range(5))
            * (run.size / target.nbytes),
        }
        for name, source in copies.items()
    ]


def beside_an_engine(run: Run) -> list[Row]:
    """A thread stands for an engine. Each of its steps multiplies a small batch by every matrix."""
    matrices = [tensor for tensor in run.worker.values() if tensor.dim() == 2]
    batches = {m.shape[1]: m[:16].clone() for m in matrices}
    steps: list[tuple[float, float]] = []
    is_done = threading.Event()

    def serve() -> None:
        with torch.cuda.stream(torch.cuda.Stream()):
            while not is_done.is_set():
                step = run.timed(lambda: [batches[m.shape[1]] @ m.T for m in matrices])[1]
                steps.append((time.perf_counter(), step))

    def during(name: str, action: Callable[[], Result]) -> Result:
        started = time.perf_counter()
        result, seconds = timed(action)
        time.sleep(0.1)
        times = [t for end, t in steps if end > started and end - t < started + seconds]
        rows.append(
            {
                "during": name,
                "ms": 1000 * seconds,
                "engine's median step, ms": 1000 * statistics.median(times),
                "longest, ms": 1000 * max(times),
            }
        )
        return result

    rows: list[Row] = []
    with ours(run, diff_on_device=True) as method:
        for behind in (1, FAR_BEHIND):
            for _ in range(behind):
                run.step()
                method.publish()
                method.flush()
            is_done.clear()
            engine = threading.Thread(target=serve)
            engine.start()
            time.sleep(0.5)
            if behind == 1:
                during("nothing", lambda: time.sleep(0.5))
            commit = during(f"a fetch, {behind} behind", method.fetch)
            is_done.set()
            engine.join()
            commit()
            run.check()
    return rows


def quantising(run: Run) -> list[Row]:
    """The trainer's stall in each format, with the snapshot on the GPU."""

    def compressed(**weights: object) -> dict[str, Any]:
        groups = {"all": {"targets": ["Linear"], "weights": weights}}
        return {"quant_method": "compressed-tensors", "config_groups": groups}

    recipes = {
        "BF16": None,
        "Block FP8": {"quant_method": "fp8"},
        "FP8 by channel": compressed(type="float", strategy="channel"),
        "INT4 by 32": compressed(num_bits=4, group_size=32),
        "MXFP4": compressed(num_bits=4, type="float", group_size=32, scale_dtype="torch.uint8"),
    }
    rows: list[Row] = []
    for name, recipe in recipes.items():
        stalls = []
        with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
            options: dict[str, Any] = {"background": True, "diff_on_device": True}
            with weightpulse.Publisher(folder, quantize=recipe, **options) as publisher:
                for _ in range(2 + ROUNDS):
                    run.step()
                    stalls.append(run.timed(lambda: publisher.publish(run.trainer, 0))[1])
                    publisher.flush()
        stall = 1000 * statistics.median(stalls[2:])
        plain = rows[0]["stall, ms"] if rows else stall
        rows.append({"format": name, "stall, ms": stall, "stall / BF16": stall / plain})
    return rows


class Narrowing(torch.nn.Module):
    """Stands for an engine that quantises as it loads, so that each matrix has a shadow layer."""

    def __init__(self, weights: Bits) -> None:
        super().__init__()
        self.numbers = {name: number for number, name in enumerate(weights)}
        self.layers = torch.nn.ModuleList(torch.nn.Module() for _ in weights)
        for layer, tensor in zip(self.layers, weights.values(), strict=True):
            layer.weight = torch.nn.Parameter(tensor.to(torch.float8_e5m2), requires_grad=False)

    def load_weights(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
        for name, tensor in tensors:
            weight: Any = self.layers[self.numbers[name]].weight
            weight.data.copy_(tensor.to(weight.device).to(weight.dtype))


def shadows(run: Run) -> Row:
    """A worker that holds the matrices of the first eight layers."""
    held = {n: t for n, t in run.trainer.items() if re.search(r"layers\.[0-7]\..*proj", n)}
    model, fetches, pauses = Narrowing(held), [], []
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm") as folder,
        weightpulse.Publisher(folder, diff_on_device=True) as publisher,
    ):
        subscriber = weightpulse.torch.PlacedSubscriber(folder, model)
        for _ in range(1 + ROUNDS):
            run.step()
            publisher.publish(held, 0)
            update, fetching = run.timed(subscriber.fetch)
            assert update
            fetches.append(fetching)
            pauses.append(run.timed(update.commit)[1])
            for ours, right in zip(model.parameters(), Narrowing(held).parameters(), strict=True):
                assert torch.equal(ours.view(torch.uint8), right.view(torch.uint8))
        assert len(subscriber.prove().proved) == len(held)
    return {
        "GB of BF16": sum(each.nbytes for each in held.values()) / 1e9,
        "fetch, ms": 1000 * statistics.median(fetches[1:]),
        "pause, ms": 1000 * statistics.median(pauses[1:]),
    }


def join(run: Run) -> Row:
    for tensor in run.worker.values():
        tensor.zero_()
    update, fetching = run.timed(weightpulse.Subscriber(STREAM, run.worker).fetch)
    assert update
    pause = run.timed(update.commit)[1]
    run.check()
    return {"patches after it": update.info.patches, "fetch, s": fetching, "pause, s": pause}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=14)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu: a dry run")
    parser.add_argument("--portable", action="store_true", help="also time the portable path")
    arguments = parser.parse_args()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.exit(1, "torch finds no GPU\n")
    if arguments.device == "cuda" and not handles.has_backend(0):
        parser.exit(1, "the CUDA backend does not work here\n")
    run = Run(1e9 * arguments.gigabytes, arguments.device)
    print(f"{torch.cuda.get_device_name() if run.is_gpu else 'no GPU'}; {machine()}")
    print_table(f"{run.size / 1e9:.3g} GB of random BF16", limits(run))
    methods = {
        "verl's method": verl(run),
        "snapshot on the GPU": ours(run, diff_on_device=True),
        "pinned snapshot": ours(run),
        "snapshot on the GPU, absolute": ours(run, diff_on_device=True, codec="absolute"),
    }
    if arguments.portable:
        methods["portable path"] = ours(run, has_backend=False)
    rows = []
    for name, method in methods.items():
        with method as calls:
            rows += measure(run, name, calls)
        del calls
        if name == "snapshot on the GPU":
            joined = join(run)
    print_table("1% changed in each step", rows)
    print_table("A join from the first anchor", [joined])
    if run.is_gpu:
        print_table("Beside an engine", beside_an_engine(run))
    print_table("Quantising", quantising(run))
    print_table("Shadow layers", [shadows(run)])


if __name__ == "__main__":
    main()
