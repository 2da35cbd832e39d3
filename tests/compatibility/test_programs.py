"""A program that was written against a release keeps working. released.json holds 5151d33."""

import json
import re
import subprocess
import urllib.error
import urllib.request
from pathlib import Path

import numpy as np
import pytest

import weightpulse as wp
from compatibility import pin
from support.manual import surroundings
from support.programs import ROOT
from support.weights import bits

RELEASED = json.loads(Path(__file__).with_name("released.json").read_text())
# CHANGELOG.md has the upgrade step for each.
NEW_DEFAULTS = ["weightpulse.Publisher.__init__", "weightpulse.Retention.__init__"]
WEIGHTS = {"w": np.arange(64, dtype=np.float32)}


def accepts_the_same_calls(now, released):
    """Whether each call that the released parameters took still means the same."""
    required = {name for name, _, default in released if default is None}
    now = [[name, kind, None if name in required else default] for name, kind, default in now]
    by_position = [each for each in released if each[1].startswith("positional")]
    added = [each for each in now if each not in released]
    return (
        now[: len(by_position)] == by_position
        and all(each in now for each in released)
        and all(default is not None for _, _, default in added)
    )


def test_python_names_and_parameters():
    now = pin.python_names(ROOT)
    assert RELEASED["python"].keys() - now.keys() == set()
    assert [
        name
        for name, old in RELEASED["python"].items()
        if old and not accepts_the_same_calls(now[name], old)
    ] == NEW_DEFAULTS


@pytest.mark.parametrize(
    "now",
    [
        [["b", "positional or keyword", "1"], ["a", "positional or keyword", None]],
        [["a", "positional or keyword", None], ["b", "positional or keyword", "2"]],
        [["a", "positional or keyword", None], ["b", "keyword-only", "1"]],
        [["a", "positional or keyword", None]],
    ],
)
def test_a_break_is_noticed(now):
    released = [["a", "positional or keyword", None], ["b", "positional or keyword", "1"]]
    assert not accepts_the_same_calls(now, released)
    assert not accepts_the_same_calls([*released, ["c", "keyword-only", None]], released)
    assert accepts_the_same_calls([*released, ["c", "keyword-only", "3"]], released)


def test_the_keywords_of_every_stream(tmp_path):
    wp.keygen(tmp_path / "run")
    keys = {"trust": [tmp_path / "run.pub"], "secret": tmp_path / "run.secret", "threads": 1}
    with wp.Publisher(tmp_path / "stream", sign_key=tmp_path / "run.key", **keys) as publisher:
        publisher.publish(WEIGHTS, 0)
    stream_id = wp.inspect(tmp_path / "stream", **keys).id
    assert wp.verify(tmp_path / "stream", stream_id=stream_id, **keys).is_signed


def run_page(page, folder, monkeypatch):
    """Run one page's snippets, and return their variables."""
    manual = Path(__file__).with_name("released").joinpath("manual.md").read_text()
    text = manual.partition(f"## {page}\n")[2].partition("\n## ")[0]
    monkeypatch.chdir(folder)
    names = surroundings()
    if page == "docs/engines.md":
        wp.Publisher("stream", background=False).publish(names["worker"], 0)
    for snippet in re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        exec(snippet.replace("s3://runs/demo", "stream"), names)
    return names


@pytest.mark.parametrize("page", ["README.md", "docs/guide.md", "docs/fleet.md"])
def test_released_programs_that_sync_a_worker(page, tmp_path, monkeypatch):
    worker = run_page(page, tmp_path, monkeypatch)["worker"]
    assert wp.digest(worker) == wp.inspect("stream").versions[-1].digest


def test_the_released_program_for_placements(tmp_path, monkeypatch):
    names = run_page("docs/engines.md", tmp_path, monkeypatch)
    held = {"weight": names["fused"][:, :64], "bias": names["fused"][:, 64]}
    assert bits(held) == bits(names["worker"].state_dict())


def test_the_released_program_that_quantises(tmp_path, monkeypatch):
    run_page("docs/quantization.md", tmp_path, monkeypatch)
    assert {each.dtype for each in wp.inspect("stream").tensors} == {"F8_E4M3", "F32", "BF16"}


def test_the_released_cpp_program(tmp_path):
    program = ROOT / "build/release/tests/weightpulse_released_follow"
    assert subprocess.check_output([program, tmp_path], text=True).count("identical") == 3


def test_commands_and_flags():
    now = pin.commands()
    for name, released in RELEASED["commands"].items():
        # An argument may become optional.
        assert released["usage"] in {
            now[name]["usage"],
            re.sub(r"\[(\w+)]$", r"\1", now[name]["usage"]),
        }
        assert now[name]["required"] == released["required"]
        assert set(released["flags"]) - set(now[name]["flags"]) == set()


def test_routes(tmp_path):
    wp.Publisher(tmp_path).publish(WEIGHTS, 0)
    wp.merge(tmp_path, anchor=True)
    keys = [str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*") if path.is_file()]
    assert {key.partition("/")[0] for key in keys} >= {
        *("head", "catalog", "versions", "catalogs", "objects")
    }
    with wp.Server(tmp_path) as server:

        def get(route, **headers):
            request = urllib.request.Request(f"{server.url}/{route}", headers=headers)
            try:
                return urllib.request.urlopen(request)
            except urllib.error.HTTPError as error:
                return error

        for key in keys:
            assert get(key).read() == (tmp_path / key).read_bytes()
        assert get("versions/000000000001", Range="bytes=2-4").status == 206
        assert get("versions/000000000009").status == 404
        known = {"If-None-Match": get("head").headers["ETag"], "Prefer": "wait=0"}
        assert get("head", **known).status == 304
        assert get("health").read() == b"ok\n"
        metrics = set(re.findall(r"^weightpulse_(\w+) ", get("metrics").read().decode(), re.M))
        counters = "requests refused sent_bytes head_changes cache_hits upstream_reads"
        counters += " upstream_bytes upstream_errors"
        assert metrics >= {f"{name}_total" for name in counters.split()}
        assert metrics >= {"waiting_subscribers", "cache_bytes"}
