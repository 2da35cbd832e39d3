import re
import sys

import pytest

from support.programs import ROOT, isolated

pytestmark = pytest.mark.long


def test_runners_follow_the_learner_through_kills_and_skipped_versions(tmp_path):
    program = ROOT / "tests/frameworks/programs/runners.py"
    assert "passed" in isolated(sys.executable, program, tmp_path / "checkpoint", HOME=tmp_path)


def test_the_example(tmp_path):
    arguments = ["--iterations=1", "--dtype=bfloat16"]
    output = isolated(sys.executable, ROOT / "examples/rllib_ppo.py", *arguments, HOME=tmp_path)
    assert re.search(r"[1-9]\d* bytes in place of \d+", output)
