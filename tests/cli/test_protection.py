"""No protection switches off, and no failure passes, in silence."""

import hashlib
import json
import math
import signal
import subprocess
import sys
import time

import pytest

import weightpulse as wp
from support.mock_server import mock_server
from support.programs import cli
from support.streams import Run


def rewrite_head(stream, change):
    lines = (stream / "head").read_bytes().split(b"\n")[:3]
    change(lines)
    text = b"\n".join(lines) + b"\n"
    (stream / "head").write_bytes(text + hashlib.sha256(text).hexdigest().encode() + b"\n")


@pytest.mark.parametrize(
    ("command", "option"),
    [
        ("publish", "--secret"),
        ("publish", "--sign-key"),
        ("sync", "--stream-id"),
        ("sync", "--max-age"),
        ("sync", "--ca-file"),
        ("sync", "--token-file"),
        ("serve", "--token-file"),
        ("serve", "--upstream-token-file"),
    ],
)
def test_an_empty_option_is_refused(command, option, steps, tmp_path):
    stream = tmp_path / "stream"
    arguments = {
        "publish": [steps[0][0], stream, "--step=0"],
        "sync": [stream, tmp_path / "out"],
        "serve": [stream, "--port=0"],
    }[command]
    message = cli(command, *arguments, option, "", code=2).stderr
    assert option in message
    assert "empty" in message
    assert not stream.exists()


@pytest.mark.parametrize("keyword", ["secret", "sign_key", "trust", "stream_id"])
def test_an_empty_keyword_is_refused(keyword, tmp_path):
    with pytest.raises(wp.InvalidArgument, match=f"{keyword} is empty"):
        wp.Publisher(tmp_path, **{keyword: ""})


def test_trusting_no_keys_is_refused(tmp_path):
    run = Run(tmp_path).publish()
    for keys in ([], (), tmp_path.glob("*.pub")):
        with pytest.raises(wp.InvalidArgument, match="trust is empty"):
            run.join(tmp_path, trust=keys)
    assert "--trust" in cli("sync", tmp_path, tmp_path / "out", "--trust", "", code=2).stderr
    wp.keygen(tmp_path / "run")
    with pytest.raises(wp.TrustError, match="not signed"):
        run.join(tmp_path, trust=tmp_path.glob("*.pub"))


@pytest.mark.parametrize("keyword", ["tls_certificate", "tls_key"])
def test_an_empty_keyword_does_not_turn_tls_off(keyword, tmp_path):
    with pytest.raises(wp.InvalidArgument, match=f"{keyword} is empty"):
        wp.Server(tmp_path, **{keyword: ""})


@pytest.mark.parametrize("limit", ["0", "-1", "nan"])
def test_no_value_of_max_age_turns_the_limit_off(limit, tmp_path):
    Run(tmp_path / "run").publish()
    refused = cli("sync", tmp_path / "run", tmp_path / "out", f"--max-age={limit}", code=2)
    assert "--max-age must be above 0" in refused.stderr
    assert not (tmp_path / "out").exists()


def test_a_time_far_ahead_does_not_satisfy_max_age(tmp_path):
    run = Run(tmp_path).publish()

    def postdate(lines):
        lines[1] = json.dumps({**json.loads(lines[1]), "time": time.time() + 1000}).encode()

    rewrite_head(tmp_path, postdate)
    run.join(tmp_path, max_age=2000)
    with pytest.raises(wp.TrustError, match="in the future"):
        run.join(tmp_path, max_age=500)
    with pytest.raises(wp.InvalidArgument, match="max_age"):
        run.join(tmp_path, max_age=math.nan)


@pytest.mark.parametrize("forged", [b"nonsense", b"00" * 96, None])
def test_only_a_valid_signature_counts_as_signed(forged, tmp_path):
    stream = tmp_path / "stream"
    wp.keygen(tmp_path / "run")
    Run(stream, sign_key=tmp_path / "run.key").publish()
    assert ", signed" in cli("inspect", stream).stdout

    def forge(lines):
        if forged:
            lines[2] = forged
        else:
            lines[1] = lines[1].replace(b'"step":0', b'"step":7')

    rewrite_head(stream, forge)
    assert not wp.inspect(stream).is_signed


@pytest.mark.parametrize(
    ("hook", "code"), [("exit 3", 8), ("kill -9 $$", 8), ("if", 8), ('test -z "$1"', 0)]
)
def test_a_hook_is_judged_even_where_sigchld_is_ignored(hook, code, tmp_path):
    Run(tmp_path / "stream").publish()
    ignore = {"preexec_fn": lambda: signal.signal(signal.SIGCHLD, signal.SIG_IGN)}
    cli("sync", tmp_path / "stream", tmp_path / "out", "--exec", hook, code=code, **ignore)


@pytest.mark.parametrize(("success", "code"), [(0, 8), (None, 8), ("false", 8), (True, 0)])
def test_a_reply_that_denies_success_fails_the_hook(success, code, tmp_path):
    Run(tmp_path / "stream").publish()
    body = json.dumps({"success": success}).encode()
    with mock_server(lambda request: request.reply(200, body)) as url:
        cli("sync", tmp_path / "stream", tmp_path / "out", "--post", url, code=code)


TRAINER = """
import atexit, os, sys
atexit.register(print, "the last handler ran")
import numpy as np, weightpulse as wp

def train(run, kind):
    make = wp.torch.ShardedPublisher if kind == "sharded" else wp.Publisher
    publisher = make(run, background=True)
    publisher.publish({"w": np.zeros(9)}, 0)
    publisher.flush()
    if kind != "healthy":
        os.rename(run + "/objects", run + "/away")
        open(run + "/objects", "w").close()
    publisher.publish({"w": np.ones(9)}, 1)
    if kind == "handled":
        try:
            publisher.close()
        except wp.Error:
            pass
    return None if kind == "dropped" else publisher

kept = train(*sys.argv[1:])
sys.exit(5 if sys.argv[2] == "own status" else 0)
"""


@pytest.mark.parametrize(
    ("kind", "code"),
    [
        ("kept", 1),
        ("dropped", 1),
        ("sharded", 1),
        ("own status", 5),
        ("handled", 0),
        ("healthy", 0),
    ],
)
def test_a_lost_final_upload_shows_in_the_exit_status(kind, code, tmp_path):
    command = [sys.executable, "-c", TRAINER, tmp_path / "run", kind]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (code, "the last handler ran\n"), done.stderr
