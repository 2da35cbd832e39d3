import re
import sys

import pytest

import weightpulse as wp
from support.programs import PYTEST, ROOT, isolated


def torchrun(ranks, *arguments, **variables):
    launch = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1"]
    return isolated(sys.executable, *launch, *arguments, **variables)


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.long)])
def test_everything_on_ranks(tmp_path, ranks):
    """The first rank to fail ends the job, and its report names the test."""
    report = torchrun(
        ranks, *PYTEST, "-x", ROOT / "tests/frameworks/on_ranks", SHARED_FOLDER=tmp_path
    )
    assert len(re.findall(r"\d+ passed", report)) == ranks


def test_the_fsdp_example(tmp_path):
    torchrun(2, ROOT / "examples/fsdp_trainer.py", tmp_path)
    assert len(wp.verify(tmp_path).versions) == 20


def test_the_broadcast_example():
    assert re.findall(r"ranks (.*)", torchrun(2, ROOT / "examples/broadcast.py")) == [
        "[1]"
    ] + 19 * ["[]"]
