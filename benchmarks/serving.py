"""The pause and memory of an update to real servers, beside their own ways. Steps are synthetic.

It starts itself again in a network namespace that has only loopback.
"""

import functools
import itertools
import json
import os
import statistics
import sys
import tempfile
import time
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

ROUNDS = 31
# A client streams this many tokens, and the update is asked for after the quiet ones.
TOKENS, QUIET_TOKENS = 40, 10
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
    "vllm-recompute": (Vllm, "dense", None, {}),
    "sglang-recompute": (Sglang, "dense", None, {}),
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
    """Seconds for `write` between the engine's own pause and resume."""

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


def while_streaming(server: Any, update: Callable[[], Any]) -> tuple[Any, float, float]:
    """Return the update, the gap in which the version changed less one step, and that step."""
    arrivals = []
    with ThreadPoolExecutor() as pool:
        for event in server.stream(TOKENS):
            arrivals.append(time.perf_counter())
            last = json.loads(event)
            if len(arrivals) == QUIET_TOKENS:
                done = pool.submit(update)
    assert len(arrivals) == TOKENS, "the server has sent several tokens in one event"
    _, second = (last.get("meta_info") or last["choices"][0])["weight_versions"]
    gaps = [later - earlier for earlier, later in itertools.pairwise(arrivals)]
    usual = statistics.median(gaps[: QUIET_TOKENS - 1])
    return done.result(), gaps[second["start"] - 1] - usual, usual


def ours(server: Any, publish: Callable[[], int], size: int) -> Row:
    client = weightpulse.vllm.Client(server.address, api_key=server.key)
    server.logprobs(1)
    worker = worker_of_server()
    before, private = resident(process=worker), resident("RssAnon", worker)
    client.update(publish())  # The first also traces, and reads the first checkpoint.
    Path(f"/proc/{worker}/clear_refs").write_text("5")
    wholes = [timed(functools.partial(client.update, publish()))[1] for _ in range(3)]
    extra = resident("VmHWM", worker) - before
    # The peak above counts the pages of a host copy. Sampling would disturb the timed rounds.
    peak = private
    with ThreadPoolExecutor() as pool:
        update = pool.submit(client.update, publish())
        while wait([update], 0.001).not_done:
            peak = max(peak, resident("RssAnon", worker))
    update.result()
    rounds = [
        while_streaming(server, functools.partial(client.update, publish())) for _ in range(ROUNDS)
    ]
    updates, gaps, steps = zip(*rounds, strict=True)
    assert not any(each.was_complete or each.proof.reloaded for each in updates)
    copy = sum(each.stat().st_size for each in Path("/dev/shm").glob("weightpulse-copy-*/*/*"))
    return {
        "our pause, ms": 1000 * statistics.median(each.pause for each in updates),
        "client's gap less a step, ms": 1000 * statistics.median(gaps),
        "step, ms": 1000 * statistics.median(steps),
        "whole update, ms": 1000 * statistics.median(wholes),
        "extra memory, %": 100 * extra / size,
        "private, MB": (peak - private) / 1e6,
        "host copy, MB": copy / 1e6,
    }


def theirs(server: Any, model: Path, changes: Path | None) -> Row:
    """They write what the server already holds, which costs them the same."""
    ways: dict[str, Callable[[], object]] = {"own empty pause, ms": lambda: None}
    if not isinstance(server, Vllm):
        body = {"model_path": str(model)}
        ways["own reload, ms"] = lambda: server.call("update_weights_from_disk", body)
    else:
        ways["own reload, ms"] = lambda: server.probe("reload_weights")
        if changes:
            server.probe("probe_stage_sparse", changes)
            ways["own sparse loader, ms"] = lambda: server.probe("probe_load_sparse")
    rounds = [{way: paused(server, write) for way, write in ways.items()} for _ in range(7)]
    medians = {way: 1000 * statistics.median(each[way] for each in rounds) for way in ways}
    return {"own sparse loader, ms": "", **medians}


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

    def publish() -> int:
        step(weights)
        return publisher.publish(weights, 0).sequence

    settings = {"url": folder / "run", "kv_cache": "recompute" if "recompute" in name else "keep"}
    with kind(model, settings=settings, **variables) as server:
        row = ours(server, publish, size)
    safetensors.torch.save_file(step(weights), folder / "changes")
    with kind(model, *kind.EXTENSION, WEIGHTPULSE_WORKER=None, **variables) as server:
        row |= theirs(server, model, folder / "changes" if name == "vllm" else None)
    return {
        "server": name,
        "MB": size / 1e6,
        "ours / reload": row["our pause, ms"] / row["own reload, ms"],
        "ours / gap": row["our pause, ms"] / row["client's gap less a step, ms"],
        **row,
    }


if __name__ == "__main__":
    if sys.argv[1:2] != ["--inside"]:
        print(isolated(sys.executable, __file__, "--inside", *sys.argv[1:], timeout=3600))
        sys.exit()
    rows = []
    for name in sys.argv[2:] or CASES:
        with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
            rows.append(measure(name, Path(folder)))
    print(machine())
    print_table("Updating a server, with 1% changed", rows)
