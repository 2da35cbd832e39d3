import re
import sys

from support.programs import ROOT, isolated


def test_runners_follow_the_learner_through_kills_and_skipped_versions(tmp_path):
    assert "passed" in isolated(sys.executable, ROOT / "tests/frameworks/programs/runners.py", tmp_path)


def test_the_example():
    output = isolated(sys.executable, ROOT / "examples/rllib_ppo.py", "--iterations=2", "--dtype=bfloat16")
    patch, dense = map(int, re.findall(r"(\d+) bytes in place of (\d+)", output)[-1])
    assert 0 < patch < dense / 2
