"""What a real step costs in each quantised format, and how much of it the rounding hides."""

import argparse
import functools
import shutil
import tempfile
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

import inputs
import weightpulse
from measure import Row, machine, print_table, run_program, timed

Tensors = dict[str, torch.Tensor]
# How many steps of each run come nearest to changing 1% of its weights.
GAPS = {inputs.RUNS[1]: 1, inputs.DEMO: 8}


def recipes(old: Tensors) -> dict[str, dict[str, Any] | None]:
    def compressed(**weights: object) -> dict[str, Any]:
        groups = {"all": {"targets": ["Linear"], "weights": weights}}
        return {"quant_method": "compressed-tensors", "config_groups": groups}

    size = 64 if any(t.dim() == 2 and t.shape[1] % 128 for t in old.values()) else 128
    mx = {"type": "float", "group_size": 32, "scale_dtype": "torch.uint8"}
    return {
        "BF16": None,
        "Block FP8": {"quant_method": "fp8"},
        "Block FP8, powers of two": {"quant_method": "fp8", "scale_fmt": "ue8m0"},
        "FP8 by channel": compressed(type="float", strategy="channel"),
        "MXFP8": compressed(**mx),
        "INT8 by channel": compressed(strategy="channel"),
        f"INT4 by {size}": compressed(num_bits=4, group_size=size),
        "MXFP4": compressed(num_bits=4, **mx),
    }


def load(path: Path) -> Tensors:
    file = path / "model.safetensors" if path.is_dir() else path
    return {name: tensor.clone() for name, tensor in safetensors.torch.load_file(file).items()}


def changed_codes(pair: list[Tensors], name: str, count: int) -> torch.Tensor:
    """Whether the bits of each of a matrix's `count` elements differ. They are 16, 8 or 4 wide."""
    old, new = (each.get(name, each.get(f"{name}_packed")) for each in pair)
    assert old is not None and new is not None  # noqa: PT018
    bits = old.view(torch.uint8).flatten() ^ new.view(torch.uint8).flatten()
    if len(bits) < count:
        bits = torch.stack([bits & 15, bits >> 4], 1)
    return bits.view(count, -1).amax(1) != 0


def linear_patch(pair: list[Tensors], layers: list[str]) -> int:
    stems = tuple(layers)
    old, new = ({n: t for n, t in each.items() if n.startswith(stems)} for each in pair)
    return len(weightpulse.diff(old, new))


def measure(pair: list[Tensors], recipe: Any, folder: Path, rounds: int) -> tuple[Row, list[Path]]:
    """Also return the files that a worker has before the step and after."""
    url, files = folder / "stream", []
    steps: list[tuple[weightpulse.Published, float]] = []
    plain_steps = steps.copy()
    options: dict[str, Any] = {"background": True, "retention": None, "threads": 1}
    # The two take turns, so that a noisy spell hits both alike.
    with (
        weightpulse.Publisher(url, quantize=recipe, **options) as publisher,
        weightpulse.Publisher(folder / "plain", **options) as plain,
    ):
        for step in range(1 + rounds):
            for each, results in ((publisher, steps), (plain, plain_steps)):
                results.append(timed(functools.partial(each.publish, pair[step % 2], step)))
                each.flush()
    stall, plain_stall = (min(seconds for _, seconds in each[1:]) for each in (steps, plain_steps))
    for step in (0, 1):
        weightpulse.sync(url, folder / "worker", step=step)
        files.append(Path(shutil.copy(folder / "worker/model.safetensors", folder / str(step))))
    zstd = ["zstd", "-qqf", "--single-thread", f"--patch-from={files[0]}", "--long=31"]
    run_program([*zstd, files[1], "-o", folder / "patch"])
    return {
        "model MB": steps[1][0].dense_bytes / 1e6,
        "patch": steps[1][0].bytes,
        "zstd --patch-from": (folder / "patch").stat().st_size,
        "stall, ms": 1000 * stall,
        "stall / BF16": stall / plain_stall,
    }, files


def compare(title: str, pair: list[Tensors], rounds: int) -> None:
    rows: list[Row] = []
    for name, recipe in recipes(pair[0]).items():
        with tempfile.TemporaryDirectory() as folder:
            row, files = measure(pair, recipe, Path(folder), rounds)
            plain = rows[0] if rows else row
            row["patch / BF16"] = row["patch"] / plain["patch"]
            if recipe:
                row |= within_layers(pair, list(map(load, files)))
            rows.append({"format": name, **row})
    changed = weightpulse.diff(pair[0], pair[1])
    print_table(f"{title}: {changed.changed / changed.elements:.2%} changed", rows)


def within_layers(pair: list[Tensors], coded: list[Tensors]) -> Row:
    """Embeddings, norms and the head stay BF16, so they are left out of these figures."""
    layers = [name for name in pair[0] if coded[0].keys() & {f"{name}_scale", f"{name}_scale_inv"}]
    moved = hidden = 0
    for name in layers:
        plain, codes = (changed_codes(each, name, pair[0][name].numel()) for each in (pair, coded))
        moved += int(plain.sum())
        hidden += int((plain & ~codes).sum())
    return {
        "quantised layers / BF16": linear_patch(coded, layers) / linear_patch(pair, layers),
        "hidden, %": 100 * hidden / moved,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pair", nargs=2, type=Path, help="your own BF16 files, old and new")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    print(f"{machine()}; one thread")
    if options.pair:
        compare(options.pair[1].name, list(map(load, options.pair)), options.rounds)
        return
    for run, gap in GAPS.items():
        pair = [load(run.checkpoint(back)) for back in (gap, 0)]
        compare(f"{run.name}, steps {run.steps - gap} to {run.steps}", pair, options.rounds)


if __name__ == "__main__":
    main()
