"""A program that was written against a release keeps working. released.json holds fa347c8."""

import base64
import json
import pickle
import re
import urllib.error
import urllib.request
from pathlib import Path

import pytest

import weightpulse as wp
from compatibility import pin
from support.programs import ROOT

RELEASED = json.loads(Path(__file__).with_name("released.json").read_text())


def accepts_the_same_calls(now, released):
    """Whether each call that the released parameters took still means the same."""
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
        if not accepts_the_same_calls(now[name], old)
    ] == []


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
        publisher.publish(pin.OLD, 0)
    stream_id = wp.inspect(tmp_path / "stream", **keys).id
    assert wp.verify(tmp_path / "stream", stream_id=stream_id, **keys).is_signed


def test_cpp_declarations():
    def reached_from(header):
        text = (ROOT / "include/weightpulse" / header).read_text()
        return {header}.union(*map(reached_from, re.findall(r"<weightpulse/(.*)>", text)))

    now = set(pin.cpp_declarations(ROOT))
    for released in RELEASED["c++"]:
        header, _, declaration = released.partition(":")
        assert now & {f"{each}:{declaration}" for each in reached_from(header)}, released
        assert header in reached_from("weightpulse.h")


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


def test_a_pickled_patch():
    weights = {"w": pin.OLD["w"].copy()}
    wp.apply(pickle.loads(base64.b64decode(RELEASED["pickled patch"])), weights)
    assert weights["w"].tobytes() == pin.NEW["w"].tobytes()


def test_other_pickled_results_find_their_classes():
    for module, name in [
        ("_stream", "Version"),
        ("_publisher", "Published"),
        ("_subscriber", "Synced"),
        ("_errors", "Conflict"),
    ]:
        assert pickle.loads(f"cweightpulse.{module}\n{name}\n.".encode()) is getattr(wp, name)


def test_routes(tmp_path):
    wp.Publisher(tmp_path).publish(pin.OLD, 0)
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
