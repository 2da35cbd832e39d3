"""A new version's file shares the space of what did not change, on a file system that can."""

import sys

import pytest

from support.programs import isolated

PROGRAM = """
import os, sys, numpy as np, safetensors.numpy, weightpulse as wp
from support.programs import cli

def used():
    os.sync()
    state = os.statvfs(".")
    return (state.f_blocks - state.f_bfree) * state.f_frsize

os.chdir(sys.argv[1])
frozen = np.random.default_rng(0).integers(0, 256, 40_000_003, np.uint8)
steps = [{"frozen": frozen, "trained": np.full(3_000_001, step, np.uint8)} for step in range(2)]
with wp.Publisher("../stream") as publisher:
    for step, weights in enumerate(steps):
        publisher.publish(weights, step)
        safetensors.numpy.save_file(weights, f"../{step}.safetensors")
wp.sync("../stream", "model", step=0)
os.link("model/model.safetensors", "old.safetensors")
cli("diff", "../0.safetensors", "../1.safetensors", "-o", "../patch")
for write, path in [
    (lambda: wp.sync("../stream", "model"), "model"),
    (lambda: cli("apply", "old.safetensors", "../patch", "-o", "new"), "new"),
]:
    before = used()
    write()
    assert 3_000_000 < used() - before < 4_000_000, used() - before
    assert wp.digest(path) == wp.digest(steps[1])
assert wp.digest("old.safetensors") == wp.digest(steps[0])
"""


@pytest.mark.long
def test_sync_and_apply_clone_on_xfs(tmp_path):
    """Mounting the image takes root. The mount ends with its namespace."""
    (tmp_path / "disk").mkdir()
    with (tmp_path / "image").open("wb") as image:
        image.truncate(400 << 20)
    mounted = (
        'mkfs.xfs -q "$1/image" && mount -o loop "$1/image" "$1/disk" && "$2" -c "$3" "$1/disk"'
    )
    isolated("sh", "-c", mounted, "sh", tmp_path, sys.executable, PROGRAM)
