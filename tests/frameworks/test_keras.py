import sys

import numpy as np
import torch

import weightpulse as wp
from support.programs import ROOT, isolated


def test_keras_publishes_follows_and_reads_a_stream_from_torch(tmp_path):
    layer, expected = torch.nn.Linear(7, 5).requires_grad_(False), []
    with wp.Publisher(tmp_path / "torch", dtype="bfloat16") as publisher:
        for step in range(3):
            layer.weight[step] += 1
            publisher.publish(layer.state_dict(), step)
            expected.append(torch.vstack([layer.weight.T, layer.bias]).bfloat16().float())
    np.save(tmp_path / "expected.npy", torch.stack(expected).numpy())
    program = ROOT / "tests/frameworks/programs/variables.py"
    assert "identical: True" in isolated(
        sys.executable, program, tmp_path, KERAS_BACKEND="tensorflow"
    )
