"""What a real step costs as GGUF, and what following it in place takes."""

import argparse
import filecmp
import tempfile
from functools import partial
from pathlib import Path

import gguf
import numpy as np

import inputs
import weightpulse
from inputs import CLI, Weights
from measure import Row, machine, print_table, run_program, timed

KINDS = [gguf.GGMLQuantizationType[name] for name in ("BF16", "Q8_0", "Q5_0", "Q4_0")]


def quantize(weights: Weights, kind: gguf.GGMLQuantizationType) -> Weights:
    return {
        name: gguf.quants.quantize(array.astype(np.float32), kind)
        for name, array in weights.items()
        if array.ndim == 2
    }


def save(path: Path, weights: Weights, kind: gguf.GGMLQuantizationType) -> Weights:
    """Return the matrices, which are quantised. The rest is F32, as llama.cpp has it."""
    writer, matrices = gguf.GGUFWriter(path, "any"), quantize(weights, kind)
    for name, array in weights.items():
        if name in matrices:
            writer.add_tensor(name, matrices[name], raw_dtype=kind)
        else:
            writer.add_tensor(name, array.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return matrices


def hidden_share(
    pair: list[Weights], coded: list[Weights], kind: gguf.GGMLQuantizationType
) -> float:
    """Of the weights that changed, those whose dequantised bits did not."""
    moved = hidden = 0
    for name in coded[0]:
        plain = inputs.lanes(pair[0][name]) != inputs.lanes(pair[1][name])
        old, new = (inputs.lanes(gguf.quants.dequantize(each[name], kind)) for each in coded)
        moved += int(plain.sum())
        hidden += int((plain & (old == new)).sum())
    return hidden / moved


def measure(pair: list[Weights], kind: gguf.GGMLQuantizationType, folder: Path) -> Row:
    old, new, held, stream = (folder / name for name in ("0.gguf", "1.gguf", "m.gguf", "stream"))
    first = save(old, pair[0], kind)
    second, converting = timed(partial(save, new, pair[1], kind))
    weightpulse.publish(old, stream, 0)
    published, publishing = timed(partial(weightpulse.publish, new, stream, 1, base=old))
    zstd = ["zstd", "-qqf", "--single-thread", f"--patch-from={old}", "--long=31"]
    run_program([*zstd, new, "-o", folder / "patch"])
    with weightpulse.Server(stream, port=0) as server:
        _, joining = run_program([CLI, "sync", server.url, held, "--in-place", "--step=0"])
        seconds, peak = run_program([CLI, "sync", server.url, held, "--in-place"])
    if not filecmp.cmp(held, new, shallow=False):
        raise AssertionError("the device does not hold the file")
    return {
        "type": kind.name,
        "file MB": new.stat().st_size / 1e6,
        "patch": published.bytes,
        "patch / BF16": published.bytes / len(weightpulse.diff(pair[0], pair[1])),
        "zstd --patch-from": (folder / "patch").stat().st_size,
        "hidden, %": 100 * hidden_share(pair, [first, second], kind),
        "convert ms": 1000 * converting,
        "publish ms": 1000 * publishing,
        "in place ms": 1000 * seconds,
        "its peak MB": peak / 1e6,
        "peak MB to join": joining / 1e6,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pair", nargs=2, type=Path, help="your own BF16 checkpoints, old and new")
    paths = parser.parse_args().pair or [inputs.RUNS[1].checkpoint(back) for back in (1, 0)]
    pair, rows = list(map(inputs.load, paths)), []
    print(machine())
    for kind in KINDS:
        with tempfile.TemporaryDirectory(dir=inputs.OUT.parent) as folder:
            rows.append(measure(pair, kind, Path(folder)))
    patch = weightpulse.diff(pair[0], pair[1])
    print_table(f"{patch.changed / patch.elements:.2%} changed; {len(patch):,} bytes as BF16", rows)


if __name__ == "__main__":
    main()
