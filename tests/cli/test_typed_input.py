"""Input as people type it works, or gets a message that names the cause."""

import json
import os
import resource
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import weightpulse as wp
from support.programs import cli
from support.streams import Remote, Run


@pytest.fixture
def places(tmp_path, monkeypatch):
    """An empty working folder, and an empty home."""
    for name in ("work", "home"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    return tmp_path / "work", tmp_path / "home"


@pytest.mark.parametrize(
    ("url", "words"),
    [
        (Path("s3://bucket/run"), "lost a slash"),
        ("/data/https:/host/run", "lost a slash"),
        ("localhost:8420", "http://"),
        ("127.0.0.1:8420/run", "http://"),
    ],
)
def test_a_mistyped_url_does_not_become_a_folder(url, words, places):
    with pytest.raises(wp.InvalidArgument, match=words):
        wp.Publisher(url)
    assert os.listdir(places[0]) == []


@pytest.mark.parametrize(
    "url", ["s3://bucket/x", "HTTPS://me:password@host/x.gguf", "oci://x/y", Path("gs://bucket/x")]
)
def test_a_url_is_no_local_path(url, steps, places, tmp_path):
    (old, _), (new, _), stream, patch = *steps[:2], tmp_path / "stream", tmp_path / "patch"
    for step, path in enumerate([old, new]):
        wp.publish(path, stream, step)
    cli("diff", old, new, "-o", patch)
    cli("anchor", old, "-o", tmp_path / "anchor")
    for arguments in [
        ["sync", stream, url],
        ["sync", stream, url, "--follow"],
        ["sync", stream, "model", "--trust", url],
        ["publish", url, "run", "--step=0"],
        ["publish", old, "run", "--step=0", "--files", url],
        ["digest", url],
        ["diff", old, url, "-o", "out"],
        ["diff", old, new, "-o", url],
        ["diff", 0, 1, "--in", stream, "-o", url],
        ["anchor", old, "-o", url],
        ["apply", url, patch, "-o", "out"],
        ["apply", old, url, "-o", "out"],
        ["apply", old, patch, "-o", url],
        ["apply", tmp_path / "anchor", "-o", url],
        ["profile", old, url],
        ["profile", old, new, "--html", url],
        ["keygen", url],
    ]:
        message = cli(*arguments, code=2).stderr
        assert ("URL" in message, "password" in message) == (True, False), arguments
    for call in [
        lambda: wp.sync(stream, url),
        lambda: wp.Patch.open(url),
        lambda: wp.EngineSubscriber(stream, host_copy=url),
        lambda: wp.Publisher(tmp_path / "other", files=url),
        lambda: wp.Subscriber(Remote(stream), {"w": np.ones(1)}, downloads=url),
    ]:
        with pytest.raises(wp.InvalidArgument, match="URL"):
            call()
    assert os.listdir(places[0]) == []


def test_a_folder_may_still_have_a_colon_in_its_name(places):
    for name in ("qwen2.5:7000", "./localhost:8420"):
        Run(name).publish().join(name)
    (places[0] / "s3:").mkdir()
    (places[0] / "qwen2.5:7000").rename(places[0] / "s3:/run")
    assert len(wp.inspect("s3:/run").versions) == 1


def test_a_tilde_is_the_home_folder(places):
    wp.keygen("~/keys/run")
    run = Run("~/run", secret="~/keys/run.secret").publish()
    cli(
        "sync",
        "~/run",
        "~/model",
        "--secret=~/keys/run.secret",
        "--exec",
        'test "$WEIGHTPULSE_DIR" = ~/model',
    )
    assert "encrypted" in cli("inspect", "~/run", "--secret=~/keys/run.secret").stdout
    assert wp.digest("~/model") == run.digests[0]
    assert os.listdir(places[0]) == []
    assert sorted(os.listdir(places[1])) == ["keys", "model", "run"]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("bf16", "bfloat16"),
        ("torch.bfloat16", "bfloat16"),
        ("BFloat16", "bfloat16"),
        ("fp16", "float16"),
        ("FP16", "float16"),
        ("torch.half", "float16"),
        ("fp32", "float32"),
    ],
)
def test_dtypes_go_by_their_usual_names(typed, meant, tmp_path):
    weights = {"w": np.linspace(0, 1, 99, dtype=np.float32)}
    safetensors.numpy.save_file(weights, tmp_path / "file")
    expected = wp.digest(weights, dtype=meant)
    assert wp.digest(weights, dtype=typed) == expected
    assert expected in cli("digest", tmp_path / "file", "--dtype", typed).stdout


def test_hex_may_be_in_upper_case(tmp_path):
    wp.keygen(tmp_path / "run")
    secret = tmp_path / "run.secret"
    run = Run(tmp_path / "stream", secret=secret).publish()
    secret.write_text(secret.read_text().upper())
    stream_id = wp.inspect(tmp_path / "stream", secret=secret).id.upper()
    run.join(tmp_path / "stream", secret=secret, stream_id=stream_id)


@pytest.mark.parametrize(
    "character", ["\x1b", "\x9b", "\u202e", "\u2066", "\u200f", "\u2028"], ids=ascii
)
def test_a_tensor_name_does_not_steer_the_terminal(character, tmp_path):
    name, files = f"é{character}name", [tmp_path / "a", tmp_path / "b", tmp_path / "other"]
    for file, weights in zip(
        files,
        [{name: np.zeros(9, np.float16)}, {name: np.ones(9, np.float16)}, {"w": np.ones(9)}],
        strict=True,
    ):
        safetensors.numpy.save_file(weights, file)
    as_json = cli("inspect", files[0], "--json").stdout
    assert json.loads(as_json)["tensors"][0]["name"] == name
    with pytest.raises(wp.InvalidArgument) as raised:
        wp.digest({name: "not a tensor"})
    mismatch = ["diff", files[2], files[0], "-o", tmp_path / "patch"]
    shown = [
        cli("inspect", files[0]).stdout,
        str(raised.value),
        cli("profile", *files[:2]).stdout,
        cli("profile", *files[:2], "--json").stdout,
        cli(*mismatch, code=5).stderr,
        cli(*mismatch, "--json", code=5).stderr,
        as_json,
    ]
    assert "é\\" in shown[0]
    assert [text for text in shown if character in text] == []


def test_more_side_files_than_can_be_open_at_once(tmp_path):
    (tmp_path / "files").mkdir()
    for number in range(100):
        (tmp_path / f"files/{number}.json").write_text("{}")
    Run(tmp_path / "stream", files=tmp_path / "files").publish()
    cap = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (50, 50))}
    cli("sync", tmp_path / "stream", tmp_path / "out", **cap)
    assert len(list((tmp_path / "out").glob("[0-9]*.json"))) == 100
