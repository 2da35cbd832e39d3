import json
import re
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
import torch

import inputs
import measure
import quantize
import weightpulse as wp
from support.programs import ROOT

pytestmark = pytest.mark.slow


def test_the_yardstick_is_the_entropy_of_a_known_source():
    old = np.repeat(np.array([0x3C00, 0x3D00], np.uint16), 4000)
    new = old.copy()
    new[:2000] += (
        1  # Half of one exponent: a bit for each of its elements, and a sign for each change.
    )
    assert measure.yardstick({"w": old}, {"w": new}) == pytest.approx((4000 + 2000) / 8)


@pytest.mark.parametrize("steps", [1, 8, 32])
def test_relative_patches_stay_near_the_entropy(steps):
    old, new = inputs.synthetic(1 << 22, inputs.bf16, inputs.bf16, steps=steps)
    assert len(wp.diff(old, new)) <= 1.08 * measure.yardstick(old, new)
    absolute = wp.diff(old, new, "absolute")
    assert len(absolute) <= 2.8 * absolute.changed


def run_on_a_pair(program, folder):
    pair = [folder / "old.safetensors", folder / "new.safetensors"]
    for path, weights in zip(
        pair, inputs.synthetic(1 << 20, inputs.bf16, inputs.bf16), strict=True
    ):
        safetensors.numpy.save_file(weights, path)
    options = ["--pair", *pair, "--rounds=1", "--out", folder]
    subprocess.run([sys.executable, ROOT / "benchmarks" / program, *options], check=True)


def test_every_method_reproduces_a_pair_and_ours_is_smallest(tmp_path):
    run_on_a_pair("bench.py", tmp_path)
    rows = next(iter(json.loads((tmp_path / "results.json").read_text())["tables"].values()))
    sizes = {row["method"]: row["bytes"] for row in rows if "peak MB" in row}
    assert (len(sizes), min(sizes, key=sizes.get)) == (10, "weightpulse relative")


def test_every_method_crosses_links_that_are_really_limited(tmp_path):
    run_on_a_pair("end_to_end.py", tmp_path)
    (rows,) = json.loads((tmp_path / "sync.json").read_text()).values()
    dense = rows[-1]
    assert (len(rows), dense["method"], dense["bytes"]) == (8, "dense copy", 2 << 20)
    assert dense["0.1 Gbit/s"] > 8 * dense["bytes"] / 100_000
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_a_dry_run_of_the_gpu_benchmark_keeps_every_worker_identical():
    command = [
        sys.executable,
        ROOT / "benchmarks/gpu.py",
        "--device=cpu",
        "--gigabytes=0.004",
        "--portable",
    ]
    table = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert "no GPU" in table
    methods = re.findall(r"^\| ([^|]+?) +\| 5 ", table, re.MULTILINE)
    assert len(set(methods)) == 5
    assert "A join" in table


def test_the_share_that_rounding_hides_is_that_of_a_known_step(tmp_path):
    # INT4's scale is 1 here, so of each three weights that move, one gets another code.
    old = {"up.weight": torch.tensor([[7.5, 1, 1, 1] * 32]).bfloat16()}
    new = {"up.weight": old["up.weight"] + torch.tensor([0, 0.25, 0.25, 1] * 32).bfloat16()}
    _, files = quantize.measure([old, new], quantize.recipes(old)["INT4 by 128"], tmp_path, 1)
    row = quantize.within_layers([old, new], list(map(quantize.load, files)))
    assert row["hidden, %"] == pytest.approx(200 / 3)
