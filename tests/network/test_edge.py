"""A real llama-server follows a GRPO run's GGUF across a bad link. `make test-edge` runs it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import weightpulse as wp
from support import ggufs
from support.programs import CLI, ROOT, cli, isolated

pytestmark = pytest.mark.edge

STEPS = 4
LLAMA = ROOT / "build/llama/bin"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    options = [f"--steps={STEPS}", "--late=99", f"--stream={folder}/trainer"]
    subprocess.run([sys.executable, ROOT / "examples/grpo/train.py", *options], check=True)
    for step in range(STEPS + 1):
        wp.sync(folder / "trainer", folder / "model", step=step)
        files = [folder / "model", folder / f"step-{step}.gguf"]
        subprocess.run([sys.executable, ROOT / "examples/edge/to_gguf.py", *files], check=True)
    return folder


def test_the_server_ends_with_the_logprobs_of_a_fresh_start(run):
    path = f"{Path(CLI).parent}:{os.environ['PATH']}:/usr/sbin:/sbin:{LLAMA}"
    program = Path(__file__).with_name("edge.py")
    result = json.loads(isolated(sys.executable, program, run, timeout=1500, PATH=path))
    assert result["lost"] > 0
    assert result["answers"][-1] == result["fresh"]
    assert len({json.dumps(answer) for answer in result["answers"]}) == STEPS + 1


def test_files_that_llama_cpp_quantised_and_split_come_back(run, tmp_path):
    for step in (STEPS - 1, STEPS):
        whole, split = tmp_path / "whole.gguf", tmp_path / str(step)
        split.mkdir()
        quantize = ["--allow-requantize", run / f"step-{step}.gguf", whole, "Q4_K_M"]
        isolated(LLAMA / "llama-quantize", *quantize)
        options = ["--split-max-tensors", 150, "--no-tensor-first-split"]
        isolated(LLAMA / "llama-gguf-split", *options, whole, split / "model")
        first = min(split.iterdir())
        cli("publish", first, tmp_path / "stream", "--step", step)
        assert not cli(
            "sync", tmp_path / "stream", tmp_path / "edge" / first.name, "--in-place"
        ).stderr
        assert len(ggufs.files(split)) == 3
        assert ggufs.files(tmp_path / "edge") == ggufs.files(split)
