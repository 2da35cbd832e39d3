"""Real servers, whose logprobs must be those of a fresh start. `make test-engines` runs all."""

import os
import re
import subprocess

import pytest
import transformers

from support.programs import PYTEST, ROOT, isolated

# TRL needs vLLM beside it.
INNER_PYTEST = [ROOT / "build/vllm/bin/python", *PYTEST]
FOLDER = ROOT / "tests/engines/on_servers"


def long_tests():
    if not os.environ.get("WEIGHTPULSE_LONG"):
        return []
    short = [f"--ignore={FOLDER}/test_{name}.py" for name in ("one_server", "following")]
    command = [*INNER_PYTEST, "--collect-only", *short, FOLDER]
    return re.findall(r"\w+\.py::.*", subprocess.check_output(command, text=True))


def run_isolated(tmp_path, *selection):
    """The report of a failure names each inner test that failed."""
    # The namespace reaches no hub.
    transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    report = isolated(*INNER_PYTEST, f"--basetemp={tmp_path}", *selection, timeout=1200)
    assert re.search(r"\d+ passed", report)


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_one_server(engine, tmp_path):
    run_isolated(tmp_path, FOLDER / "test_one_server.py", "-k", f"[{engine}")


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_a_server_that_follows(engine, tmp_path):
    """The 200 racing updates and the restart take minutes, so they are among the long tests."""
    rest = "" if LONG else " and not race_and_die and not after_a_kill"
    run_isolated(tmp_path, FOLDER / "test_following.py", "-k", f"[{engine}{rest}")


@pytest.mark.parametrize("layout", ["permuted_on_two", "requantised"])
def test_a_layout(layout, tmp_path):
    run_isolated(tmp_path, f"{FOLDER}/test_layouts.py::test_layout[{layout}]")


if LONG := long_tests():

    @pytest.mark.parametrize("name", LONG)
    def test_many_servers(name, tmp_path):
        run_isolated(tmp_path, f"{FOLDER}/{name}")
