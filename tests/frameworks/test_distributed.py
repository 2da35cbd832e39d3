import re
import sys

import pytest

import weightpulse as wp
from support.programs import ROOT, isolated


def torchrun(ranks, *arguments):
    launch = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1"]
    return isolated(sys.executable, *launch, *arguments)


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.long)])
def test_sharded_publishing_broadcasts_and_the_callback(tmp_path, ranks):
    assert (
        torchrun(ranks, ROOT / "tests/frameworks/programs/ranks.py", tmp_path).count("passed")
        == ranks
    )


def test_the_fsdp_example(tmp_path):
    torchrun(2, ROOT / "examples/fsdp_trainer.py", tmp_path)
    assert len(wp.verify(tmp_path).versions) == 20


def test_the_broadcast_example():
    assert re.findall(r"ranks (.*)", torchrun(2, ROOT / "examples/broadcast.py")) == [
        "[1]"
    ] + 19 * ["[]"]
