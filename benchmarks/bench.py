"""Bytes, trainer stall and worker pause, beside the peers and the limits, in one run."""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from itertools import chain, pairwise
from pathlib import Path

import numpy as np
import safetensors.numpy

import inputs
import weightpulse
from inputs import Weights, bf16, copy_of, count_changes, size_of, synthetic
from limits import kernels, through_a_stream
from measure import (
    Row,
    best_times,
    machine,
    memcmp,
    memcpy,
    print_table,
    run_program,
    timed,
    with_peak,
    yardstick,
)
from methods import METHODS, Method


def result_row(name: str, size: int, changes: int, seconds: list[float], peak: int) -> Row:
    row: Row = {"method": name, "bytes": size, "B/change": size / max(1, changes)}
    row |= {
        f"{stage} ms": 1000 * time
        for stage, time in zip(("encode", "prepare", "pause"), seconds, strict=False)
    }
    return row | {"peak MB": peak / 1e6}


def run_method(
    method: Method, old: Weights, new: Weights, held: Weights
) -> tuple[int, list[float]]:
    payload, encode = timed(lambda: list(method.encode(old, new)))
    commit, prepare = timed(lambda: method.prepare(iter(payload), held))
    _, pause = timed(commit)
    if not memcmp(held, new):
        raise AssertionError(f"{method.name} did not reproduce the weights")
    return sum(map(len, payload)), [encode, prepare, pause]


def run_programs(old: Weights, new: Weights, changes: int) -> list[Row]:
    """Run the general-purpose tools, on files in the page cache. They have no commit."""
    rows = []
    with tempfile.TemporaryDirectory(dir=inputs.OUT) as folder:
        a, b, patch, out = (Path(folder, name) for name in ("old", "new", "patch", "out"))
        safetensors.numpy.save_file(old, a)
        safetensors.numpy.save_file(new, b)
        zstd = ["zstd", "-qqf", "--single-thread", f"--patch-from={a}", "--long=31"]
        xdelta = ["xdelta3", "-f", "-s", a]
        for name, commands in {
            "zstd --patch-from": ([*zstd, b, "-o", patch], [*zstd, "-d", patch, "-o", out]),
            "xdelta3": ([*xdelta, "-e", b, patch], [*xdelta, "-d", patch, out]),
        }.items():
            seconds, peaks = zip(*map(run_program, commands), strict=True)
            if out.read_bytes() != b.read_bytes():
                raise AssertionError(f"{name} did not reproduce the weights")
            rows.append(result_row(name, patch.stat().st_size, changes, list(seconds), max(peaks)))
    return rows


def compare(old: Weights, new: Weights, rounds: int, *, programs: bool = False) -> list[Row]:
    changes = count_changes(old, new)
    held, rows = copy_of(old), []
    for method in METHODS:
        runs = []
        for _ in range(rounds):
            memcpy(held, old)
            runs.append(with_peak(partial(run_method, method, old, new, held)))
        seconds = [min(times[stage] for (_, times), _ in runs) for stage in range(3)]
        rows.append(result_row(method.name, runs[0][0][0], changes, seconds, runs[-1][1]))
    if programs and size_of(old) < 2e9:  # The limit of --patch-from.
        rows += run_programs(old, new, changes)
    limits = best_times(
        {"memcpy": lambda: memcpy(held, old), "memcmp": lambda: memcmp(held, old)}, 3
    )
    rows.append(
        {
            "method": "limit: memcmp, memcpy",
            "encode ms": 1000 * limits["memcmp"],
            "prepare ms": 1000 * limits["memcpy"],
        }
    )
    if all(array.dtype.name == "bfloat16" for array in old.values()):
        entropy = yardstick(old, new)
        rows.append(
            {
                "method": "limit: entropy yardstick",
                "bytes": round(entropy),
                "B/change": entropy / max(1, changes),
            }
        )
    return rows


def kernels_beside(python: Path, arguments: argparse.Namespace) -> list[Row]:
    """This build and the one that `python` imports take turns, and each keeps its best times."""
    best: dict[tuple[str, str], float] = {}
    options = ["--kernels", f"--gigabytes={arguments.gigabytes}", "--rounds=3"]
    with tempfile.TemporaryDirectory() as out:
        for _ in range(max(1, arguments.rounds // 3)):
            for side, program in {"ours": sys.executable, "theirs": str(python)}.items():
                subprocess.check_output([program, __file__, *options, f"--out={out}"])
                tables = json.loads(Path(out, "results.json").read_text())["tables"]
                for row in chain.from_iterable(tables.values()):
                    key = (row["operation"], side)
                    best[key] = min(row["ms"], best.get(key, row["ms"]))
    return [
        {
            "operation": name,
            "ms": ms,
            "the other's ms": best[name, "theirs"],
            "ratio": ms / best[name, "theirs"],
        }
        for (name, side), ms in best.items()
        if side == "ours"
    ]


def sizes(label: str, old: Weights, new: Weights) -> Row:
    found = {method.name: sum(map(len, method.encode(old, new))) for method in METHODS}
    ours = found.pop("weightpulse relative")
    patch = weightpulse.diff(old, new)
    row = {
        "weights": label,
        "changed %": 100 * patch.changed / patch.elements,
        "relative bytes": ours,
        "of dense": ours / size_of(new),
        "absolute / relative": found.pop("weightpulse absolute") / ours,
        "best peer / relative": min(found.values()) / ours,
        "anchor / dense": len(weightpulse.anchor(new)) / size_of(new),
    }
    if all(array.dtype.name == "bfloat16" for array in old.values()) and patch.changed:
        row["relative / yardstick"] = ours / yardstick(old, new)
    return row


def other_dtypes() -> list[Row]:
    views: dict[str, Callable[[inputs.Array], inputs.Array]]
    views = {"BF16": bf16, "F16": lambda master: master.astype(np.float16), "F32": np.asarray}
    pairs = {
        label: partial(synthetic, 4 * inputs.TILE, view, view) for label, view in views.items()
    }
    pairs["FP8 E4M3, F32 scales"] = partial(inputs.quantized, "fp8")
    pairs["packed 4-bit, BF16 scales"] = partial(inputs.quantized, "int4")
    rows = []
    for label, make in pairs.items():
        old, new = make()
        _, seconds = run_method(METHODS[0], old, new, copy_of(old))
        speeds = {
            "encode GB/s": size_of(old) / seconds[0] / 1e9,
            "prepare GB/s": size_of(old) / seconds[1] / 1e9,
        }
        rows.append(sizes(label, old, new) | speeds)
    return rows


def profiler_speed(paths: list[Path]) -> list[Row]:
    """One profile gives what takes a diff under each codec, and every k-step count besides."""

    def run(*arguments: object) -> Callable[[], object]:
        return partial(run_program, [inputs.CLI, *arguments, "--threads=1"])

    with tempfile.TemporaryDirectory(dir=inputs.OUT) as folder:
        diffs = [run("diff", old, new, "-o", Path(folder, "patch")) for old, new in pairwise(paths)]
        actions = {
            "diff of one pair": diffs[-1],
            "profile of that pair": run("profile", *paths[-2:]),
            f"diff of {len(diffs)} pairs": lambda: [each() for each in diffs],
            f"profile of those {len(paths)} checkpoints": run("profile", *paths),
        }
        return [
            {"command": name, "ms": 1000 * time} for name, time in best_times(actions, 5).items()
        ]


def real_sizes(new: Weights) -> list[Row]:
    return [
        sizes(f"{count} steps", inputs.load(inputs.DEMO.checkpoint(count)), new)
        for count in (1, 8, 32)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--pair",
        nargs=2,
        type=Path,
        metavar=("OLD", "NEW"),
        help="compare on your checkpoints alone",
    )
    parser.add_argument(
        "--kernels", action="store_true", help="time weightpulse against the limits alone"
    )
    parser.add_argument(
        "--beside", type=Path, metavar="PYTHON", help="time the kernels beside that Python's build"
    )
    parser.add_argument("--gigabytes", type=float, default=1, help="of synthetic BF16")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--out", type=Path, default=inputs.OUT, help="where results.json goes")
    arguments = parser.parse_args()
    for folder in (inputs.OUT, arguments.out):
        folder.mkdir(parents=True, exist_ok=True)
    elements, few = int(arguments.gigabytes * 2**29), min(3, arguments.rounds)
    tables: dict[str, list[Row]] = {}

    def report(title: str, rows: list[Row]) -> None:
        tables[title] = rows
        print_table(title, rows)
        (arguments.out / "results.json").write_text(
            json.dumps({"machine": machine(), "tables": tables}, indent=1)
        )

    print(machine())
    if arguments.beside:
        report(f"Beside {arguments.beside}", kernels_beside(arguments.beside, arguments))
        return
    if not arguments.kernels:
        paths = arguments.pair or [inputs.DEMO.checkpoint(back) for back in (1, 0)]
        old, new = map(inputs.load, paths)
        kind = "Your pair" if arguments.pair else "One real GRPO step"
        title = f"{kind}, {size_of(new) / 1e6:,.0f} MB"
        report(title, compare(old, new, few, programs=True))
        report(
            "Size on real weights",
            [sizes("your pair", old, new)] if arguments.pair else real_sizes(new),
        )
        del old, new
        run = arguments.pair or [inputs.DEMO.checkpoint(back) for back in range(8, -1, -1)]
        report("The profiler", profiler_speed(run))
    if not arguments.pair:
        label = f"{arguments.gigabytes:g} GiB of synthetic BF16"
        report(f"Against the limits, {label}", kernels(elements, arguments.rounds))
        report(f"Through a stream, {label}", through_a_stream(elements, arguments.rounds))
    if not (arguments.pair or arguments.kernels):
        old, new = synthetic(elements, bf16, bf16)
        report(f"Against the peers, {label}", compare(old, new, few))
        report("Other dtypes, synthetic", other_dtypes())
    print(f"\nResults are in {arguments.out}")


if __name__ == "__main__":
    main()
