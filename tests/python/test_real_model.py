"""The main job, on a pretrained model that is downloaded once."""

import os
import re
import subprocess
import sys

import pytest
import torch
import transformers

import weightpulse as wp
from support.programs import ROOT, cli, cli_json
from support.weights import bits

pytestmark = pytest.mark.long
# This spares a page fault for each page of every large tensor.
REUSE_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "8000000000"}


def test_the_demo_keeps_both_workers_identical_and_its_stream_loads(tmp_path):
    stream, folder = tmp_path / "stream", tmp_path / "model"
    command = [
        sys.executable,
        ROOT / "examples/grpo/train.py",
        "--steps=2",
        "--late=1",
        f"--stream={stream}",
    ]
    output = subprocess.check_output(command, text=True, timeout=900, env=os.environ | REUSE_MEMORY)
    assert re.findall(r"(yes yes|yes|NO)$", output, re.MULTILINE) == ["yes", "yes yes", "yes yes"]
    assert "worker 2 joined from an anchor" in output
    info = wp.inspect(stream)
    assert len({version.digest for version in info.versions}) == 3
    assert info.links[0].bytes < 0.70 * info.dense_bytes
    assert info.links[2].bytes < info.dense_bytes / 100

    cli("sync", stream, folder, "--step", 1)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert model.dtype == torch.bfloat16
    assert (folder / "model.safetensors").stat().st_size < 2.01 * model.num_parameters()
    assert transformers.AutoTokenizer.from_pretrained(folder).encode("4 + 4")
    assert not wp.Subscriber(stream, model.state_dict()).sync().from_anchor
    assert cli_json("sync", stream, folder)["patches"] == 1
    assert bits(transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict()) == bits(
        model.state_dict()
    )
