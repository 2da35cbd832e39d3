"""The pause and memory of an update to real servers, beside their own ways. Steps are synthetic.

It starts itself again in a network namespace that has only loopback.
"""

import functools
import os
import statistics
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

import weightpulse
from engines.run import save_model, save_quantized
from measure import Row, machine, print_table, resident, timed
from support.engines import Sglang, Vllm
from support.programs import isolated
from support.recipes import fp8

ROUNDS = 7
SIZES = {
    "vocab_size": 32000,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 10,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 64,
}
# The engine, the model, the recipe, and how the engine is to behave.
CASES: dict[str, tuple[Any, str, Any, dict[str, Any]]] = {
    "vllm": (Vllm, "dense", None, {}),
    "sglang": (Sglang, "dense", None, {}),
    "experts": (Vllm, "moe", None, {"SHIM_HOPPER": ""}),
    "permuted-experts": (Vllm, "moe", None, {"SHIM_HOPPER": "permuted_experts"}),
    "requantised-fp8": (Vllm, "dense", fp8(), {"SHIM_HOPPER": "requantised", "SHIM_QUANTIZED": 1}),
}
Weights = dict[str, torch.Tensor]


def step(weights: Weights) -> Weights:
    """Move 1% of the elements by one place, and return where and to what."""
    changes: Weights = {}
    for name, tensor in weights.items():
        flat = tensor.view(-1)
        at = (torch.rand(len(flat)) < 0.01).nonzero().view(-1)
        flat.view(torch.int16)[at] ^= 1
        changes |= {
            f"{name} at": at,
            f"{name} to": flat[at],
            f"{name} of": torch.tensor(tensor.shape),
        }
    return changes


def worker_of_server() -> int:
    """The process that holds the model has the most memory."""
    others = [int(each.name) for each in Path("/proc").glob("[0-9]*")]
    return max((each for each in others if each != os.getpid()), key=lambda p: resident(process=p))


def paused(server: Any, write: Callable[[], object]) -> float:
    """Seconds for the same calls around `write` that our client makes."""

    def update() -> None:
        if isinstance(server, Vllm):
            server.call("pause?mode=keep&clear_cache=true", {})
            write()
            server.call("resume", {})
        else:
            server.call("pause_generation", {"mode": "retract"})
            write()
            server.call("continue_generation", {"torch_empty_cache": False})

    return timed(update)[1]


def measure(name: str, folder: Path) -> Row:
    kind, family, recipe, variables = CASES[name]
    model = save_model(family, folder / "model", **SIZES, moe_intermediate_size=768)
    weights = {
        n: t.clone() for n, t in safetensors.torch.load_file(model / "model.safetensors").items()
    }
    if recipe:
        model = save_quantized(model, recipe, folder / "rollout")
    size = (model / "model.safetensors").stat().st_size
    publisher = weightpulse.Publisher(
        folder / "run", codec="absolute", background=False, quantize=recipe and model, files=model
    )
    publisher.publish(weights, 0)
    times: dict[str, list[float]] = {
        name: [] for name in ("ours", "all", "reload", "sparse", "idle")
    }
    with kind(model, *kind.EXTENSION, **variables) as server:
        client = weightpulse.vllm.Client(server.address, folder / "run", api_key=server.key)
        server.logprobs(1)
        worker = worker_of_server()
        before, private = resident(process=worker), resident("RssAnon", worker)
        extra = 0
        for number in range(ROUNDS + 1):
            changes = step(weights)
            sequence = publisher.publish(weights, 0).sequence
            Path(f"/proc/{worker}/clear_refs").write_text("5")
            done, seconds = timed(functools.partial(client.update, sequence))
            assert not done.was_complete
            assert not done.proof.reloaded
            if number > 0:  # The first also traces, and reads the first checkpoint.
                times["ours"].append(done.pause)
                times["all"].append(seconds)
                extra = max(extra, resident("VmHWM", worker) - before)
        # The peak above counts the pages of a host copy. Sampling would disturb the timed rounds.
        changes = step(weights)
        sequence = publisher.publish(weights, 0).sequence
        peak = private
        with ThreadPoolExecutor() as pool:
            update = pool.submit(client.update, sequence)
            while wait([update], 0.001).not_done:
                peak = max(peak, resident("RssAnon", worker))
        update.result()
        copy = sum(each.stat().st_size for each in Path("/dev/shm").glob("weightpulse-copy-*/*/*"))

        # They write what the server already holds, which costs them the same.
        weightpulse.sync(folder / "run", folder / "last")
        (folder / "last/model.safetensors").replace(model / "model.safetensors")
        safetensors.torch.save_file(changes, folder / "changes")
        ways: dict[str, Callable[[], object]] = {"idle": lambda: None}
        if kind is Vllm:
            if not variables:
                server.probe("probe_stage_sparse", folder / "changes")
                ways["sparse"] = lambda: server.probe("probe_load_sparse")
            ways["reload"] = lambda: server.probe("reload_weights")
        else:
            body = {"model_path": str(model)}
            ways["reload"] = lambda: server.call("update_weights_from_disk", body)
        for _ in range(ROUNDS):
            for way, write in ways.items():
                times[way].append(paused(server, write))
        assert not client.update(sequence).info.repaired
    ms = {name: 1000 * statistics.median(each) for name, each in times.items() if each}
    return {
        "server": name,
        "MB": size / 1e6,
        "our pause, ms": ms["ours"],
        "own reload, ms": ms["reload"],
        "own sparse loader, ms": ms.get("sparse", "none"),
        "pause with no write, ms": ms["idle"],
        "ours / reload": ms["ours"] / ms["reload"],
        "our whole update, ms": ms["all"],
        "extra memory, % of weights": 100 * extra / size,
        "extra private memory, MB": (peak - private) / 1e6,
        "host copy, MB": copy / 1e6,
    }


if __name__ == "__main__":
    if sys.argv[1:2] != ["--inside"]:
        print(isolated(sys.executable, __file__, "--inside", *sys.argv[1:], timeout=1800))
        sys.exit()
    rows = []
    for name in sys.argv[2:] or CASES:
        with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
            rows.append(measure(name, Path(folder)))
    print(machine())
    print_table("Updating a server, with 1% changed", rows)
