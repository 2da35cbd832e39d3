"""The cluster example with a tiny random model and every kill, and its checks on bad records."""

import importlib
import os
import re
import string
import subprocess
import sys

import pytest
import tokenizers
import transformers

import weightpulse as wp
from engines.run import save_model
from support.programs import ROOT

pytestmark = pytest.mark.long
EXAMPLE = ROOT / "examples/cluster"


def save_tiny_model(folder):
    """Its tokens are characters, so random replies have digits and earn different rewards."""
    symbols = ["<pad>", "<s>", "</s>", *string.printable]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({symbol: number for number, symbol in enumerate(symbols)}, [])
    )
    tokenizer.decoder = tokenizers.decoders.Fuse()
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>")
    wrapped.save_pretrained(save_model("plain_llama", folder, vocab_size=len(symbols)))
    return folder


def test_training_survives_the_kill_of_each_part(tmp_path):
    run = tmp_path / "run"
    command = [EXAMPLE / "isolated.sh", sys.executable, EXAMPLE / "run.py", f"--folder={run}"]
    command += [f"--model={save_tiny_model(tmp_path / 'model')}", "--calm=5", "--outage=5"]
    command += [f"--vllm={EXAMPLE}/cpu_vllm.sh", f"--seaweedfs={ROOT}/build/tools/bin/weed"]
    variables = {"PYTHONPATH": str(ROOT / "examples/grpo"), "OMP_NUM_THREADS": "1"}
    output = subprocess.check_output(command, text=True, timeout=2400, env=os.environ | variables)
    killed = re.findall(r"SIGKILL to (.*)", output)
    assert killed == ["trainer", "relay", "server 1", "server 2", "store"]
    assert re.findall(r"^(ok|FAILED) ", output, re.MULTILINE) == ["ok"] * 4
    assert "2 failed, each to a server that was killed" in output
    assert "2 steps old at most" in output
    assert len(re.findall(r"stood still for \d", output)) == 2
    assert (run / "cluster.png").read_bytes().startswith(b"\x89PNG")


@pytest.fixture
def checks(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE)
    return importlib.import_module("checks")


def test_other_logprobs_fail_and_so_do_ones_that_never_change(checks):
    cases = [(1, 1, 0), (0, 1, 0), (1, 1, 1)]
    assert [checks.same_logprobs("a", *each)[0] for each in cases] == [True, False, False]


@pytest.mark.parametrize(
    ("server", "time", "holds"),
    [("a", 15, True), ("b", 15, False), ("a", 9, False), ("a", 21, False)],
)
def test_a_request_may_fail_only_while_its_server_is_down(checks, tmp_path, server, time, holds):
    journal = checks.Journal(tmp_path)
    journal.write("kill", address="a", time=10)
    journal.write("back", time=20)
    journal.write("failure", server=server, time=time, error="refused")
    journal.write("request", versions=[1])
    assert not checks.only_kills_fail_requests(journal)[0], "no request has met an update yet"
    journal.write("request", versions=[1, 2])
    assert checks.only_kills_fail_requests(journal)[0] == holds


def test_stale_and_abandoned_rollouts_fail(checks):
    history = [(5, 0), (6, 0), (5, 1), (6, 1), (7, 1)]
    versions = {n: wp.Version(n, "", step, 0, epoch=e) for n, (step, e) in enumerate(history, 1)}
    steps = [[{"sequence": 5, "learnt_from": [made_by, 5]}] for made_by in (4, 3, 2)]
    verdicts = [checks.staleness_is_bounded(each, versions, 1)[0] for each in steps]
    assert verdicts == [True, False, False]


def test_traces_and_unseen_updates_count_as_standstill(checks, tmp_path):
    journal = checks.Journal(tmp_path)
    for instance, number, pause in [("x", 1, 1.0), ("x", 2, 0.25), ("y", 1, 0.5), ("y", 3, 0.25)]:
        journal.write("update", name="n", server="a", instance=instance, number=number, pause=pause)
    journal.write("request", server="a", seconds=100)
    journal.write("request", server="b", seconds=100)
    assert "3.00% of its 100 s of generation (NOT under 2%)" in checks.standstill(journal, "n")
