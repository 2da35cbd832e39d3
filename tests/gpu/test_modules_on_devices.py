"""Modules whose tensors are strided views of their checkpoint's, and the demo's loop."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import core_model_loading as loading

import weightpulse as wp
from support.models import held, rearranged
from support.programs import ROOT

pytestmark = pytest.mark.slow


def channels_last():
    return torch.nn.Conv2d(6, 40, 3).to(memory_format=torch.channels_last)


MODULES = {
    "transposed": lambda: rearranged(loading.Transpose()),
    "fused on disk": lambda: rearranged(
        loading.Chunk(0), sources=["qk_proj.weight"], target=["q_proj.weight", "k_proj.weight"]
    ),
    "channels last": channels_last,
}


def move(device, module):
    """As `adopt`, but each tensor keeps its strides."""
    for tensor in module.parameters():
        flat = device.put(tensor.data.as_strided((tensor.numel(),), (1,)))
        tensor.data = flat.as_strided(tensor.shape, tensor.stride())
    return module


@pytest.mark.parametrize("kind", MODULES)
def test_strided_tensors_are_proved_where_they_lie(anywhere, kind, tmp_path):
    trained, served = (move(anywhere, MODULES[kind]()) for _ in "ab")
    publisher, subscriber = wp.Publisher(tmp_path, background=True), wp.Subscriber(tmp_path, served)
    for step in range(4):
        for tensor in trained.parameters():
            tensor.data += 0.03 * (torch.rand_like(tensor) < 0.1)
        before = anywhere.waits if anywhere.kind == "stand-in" else None
        publisher.publish(trained, step)
        # The first step also checks the GPU.
        assert not step or before is None or anywhere.waits - before <= 4
        publisher.flush()
        if step == 2:
            named = dict(served.named_parameters())
            damaged = named.get("weight", named.get("model.layers.0.self_attn.q_proj.weight"))
            damaged.data[3, 1] += 1
        update = subscriber.fetch()
        # A copy on the host would have hidden the damage.
        assert update.info.repaired == (step == 2)
        update.commit()
        assert held(served) == held(trained)


def test_the_demo_is_exact_at_every_step(tmp_path):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), *sys.path])}
    command = [sys.executable, Path(__file__).with_name("demo.py"), "tiny", "--steps=3", "--late=2"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert "portable path" not in done.stderr
    steps = re.findall(r"^ +\d .* (anchor|[\d.]+%) .*\d  ((?:yes ?)+)$", done.stdout, re.MULTILINE)
    assert [matches for _, matches in steps] == ["yes", "yes", "yes yes", "yes yes"]
    assert all(float(changed[:-1]) > 0 for changed, _ in steps[1:])
