"""What the benchmarks run on: real checkpoints, and seeded synthetic weights."""

import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

import weightpulse

Array = NDArray[Any]
Weights = dict[str, Array]

ROOT = Path(__file__).parents[1]
OUT = ROOT / "build" / "bench"
CLI = Path(sys.executable).with_name("weightpulse")
TILE = 1 << 23


def master_weights(elements: int, rng: np.random.Generator) -> Array:
    return rng.standard_normal(elements, dtype=np.float32) * np.float32(0.02)


def updated(master: Array, rng: np.random.Generator) -> Array:
    """Take a small FP32 step, after which about 1% of the elements round to another BF16."""
    steps: Array = rng.standard_normal(master.size, dtype=np.float32) * np.float32(2.4e-7)
    steps += master
    return steps


def synthetic(elements: int, *views: Callable[[Array], Array], steps: int = 1) -> list[Weights]:
    """Return views of FP32 master weights: the first before the steps, and the others after.

    Tensors repeat one tile, each rotated and in its own memory, as drawing more takes long.
    """
    rng = np.random.default_rng(0)
    before = after = master_weights(min(TILE, elements), rng)
    for _ in range(steps):
        after = updated(after, rng)
    tiles = [view(after if i else before) for i, view in enumerate(views)]
    count = max(1, elements // TILE)
    return [
        {f"layers.{i}.weight": np.roll(tile, 4096 * i).reshape(-1, 2048) for i in range(count)}
        for tile in tiles
    ]


def bf16(master: Array) -> Array:
    return master.astype(ml_dtypes.bfloat16)


def quantized(kind: str) -> list[Weights]:
    """Return a synthetic pair with one scale for each block of 128, as FP8 or packed 4-bit."""
    pair = []
    for weights in synthetic(4 * TILE, np.asarray, np.asarray):
        tensors: Weights = {}
        for name, master in weights.items():
            blocks = master.reshape(-1, 128)
            scale = np.abs(blocks).max(axis=1, keepdims=True) / (448 if kind == "fp8" else 7)
            if kind == "fp8":
                tensors[name] = (blocks / scale).astype(ml_dtypes.float8_e4m3fn)
            else:
                scale = bf16(scale)
                nibbles = (np.rint(blocks / scale.astype(np.float32)) + 8).astype(np.uint8)
                tensors[name] = nibbles[:, ::2] | nibbles[:, 1::2] << 4
            tensors[f"{name}_scale"] = scale
        pair.append(tensors)
    return pair


@dataclass(frozen=True)
class Run:
    """The demo's GRPO on a pretrained model."""

    model: str
    rate: float
    steps: int

    @property
    def name(self) -> str:
        return self.model.split("/")[1]

    def checkpoint(self, back: int) -> Path:
        """Return the weights that many steps before the last. The first call trains."""
        stream, step = OUT / self.name / "stream", self.steps - back
        if (
            not (stream / "head").exists()
            or weightpulse.inspect(stream).versions[-1].step < self.steps
        ):
            train = [sys.executable, str(ROOT / "examples/grpo/train.py"), f"--stream={stream}"]
            options = [f"--model={self.model}", f"--lr={self.rate}", f"--steps={self.steps}"]
            subprocess.run([*train, *options], check=True)
        folder = stream.with_name(f"step-{step}")
        weightpulse.sync(stream, folder, step=step)
        return folder


DEMO = Run("HuggingFaceTB/SmolLM2-135M-Instruct", 1e-6, 40)
RUNS = [DEMO, Run("EleutherAI/pythia-160m", 3e-6, 12)]


def load(path: Path) -> Weights:
    """Read a file or a folder of shards. A tied output head is left out, so nobody pays twice."""
    weights: Weights = {}
    for file in sorted(path.glob("*.safetensors")) if path.is_dir() else [path]:
        weights |= {name: array.copy() for name, array in safetensors.numpy.load_file(file).items()}
    head = weights.get("lm_head.weight")
    twins = [
        a for a in weights.values() if head is not None and a is not head and a.shape == head.shape
    ]
    if head is not None and any(twin.tobytes() == head.tobytes() for twin in twins):
        del weights["lm_head.weight"]
    return weights


def lanes(array: Array) -> Array:
    """View a tensor as flat unsigned integers, so that comparing it compares bits."""
    return array.reshape(-1).view(f"u{array.itemsize}")


def count_changes(old: Weights, new: Weights) -> int:
    return sum(int(np.count_nonzero(lanes(old[name]) != lanes(new[name]))) for name in old)


def copy_of(weights: Weights) -> Weights:
    return {name: array.copy() for name, array in weights.items()}


def size_of(weights: Weights) -> int:
    return sum(array.nbytes for array in weights.values())
