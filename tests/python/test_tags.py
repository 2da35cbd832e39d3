"""A stream as a history: tags and metadata."""

import json
import os
import pty
import shutil
import subprocess

import pytest
import safetensors.torch
import torch

import weightpulse as wp
from support.programs import CLI, cli, cli_json
from support.weights import Trainer, bits, blank


def train(url, steps, trainer=None, first=0, **options):
    trainer, kept = trainer or Trainer(), {}
    with wp.Publisher(url, **options) as publisher:
        for step in range(first, first + steps):
            kept[step] = trainer.step()
            publisher.publish(kept[step], step, metadata={"reward": step / 4})
    return kept


def stored(folder):
    return {path for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("protected", [False, True])
def test_a_tagged_step_outlives_500_more(tmp_path, protected):
    wp.keygen(tmp_path / "run")
    keys = (
        {"sign_key": tmp_path / "run.key", "secret": tmp_path / "run.secret"} if protected else {}
    )
    url, trainer = tmp_path / "stream", Trainer()
    (tmp_path / "files").mkdir()
    (tmp_path / "files/config.json").write_text("{}")
    best = train(url, 6, trainer, files=tmp_path / "files", **keys)[3]
    version = wp.tag(url, "best", step=3, **keys)
    (tmp_path / "files/config.json").write_text('{"later": 1}')
    newest = train(url, 500, trainer, 6, files=tmp_path / "files", **keys)[505]
    wp.prune(url, wp.Retention(grace=0), **keys)
    info = wp.verify(url, **keys)
    assert info.tags == {"best": version}
    assert info.versions[0].step > 300
    assert not (url / "versions/000000000004").exists()

    with wp.Server(url) as origin, wp.Server(origin.url) as relay:
        assert wp.inspect(relay.url, **keys).tags["best"].metadata == {"reward": 0.75}
        assert wp.sync(relay.url, tmp_path / "model", tag="best", **keys).version == version
    assert bits(safetensors.torch.load_file(tmp_path / "model/model.safetensors")) == bits(best)
    assert (tmp_path / "model/config.json").read_text() == "{}"
    held = blank(best)
    subscriber = wp.Subscriber(url, held, **keys)
    for tag, expected in [(None, newest), ("best", best), (None, newest)]:
        subscriber.sync(tag=tag)
        assert bits(held) == bits(expected)


def test_a_retained_tag_is_reached_by_patches(tmp_path):
    held = train(tmp_path, 4)[1]
    wp.tag(tmp_path, "last")
    synced = wp.Subscriber(tmp_path, held).sync(tag="last")
    assert (synced.version.step, synced.patches, synced.from_anchor) == (3, 2, False)


def test_moving_and_deleting_leave_nothing_behind_and_spare_other_tags(tmp_path):
    train(tmp_path, 4)
    cli("tag", tmp_path, "twin", "--step=1")
    before = stored(tmp_path)
    for _ in range(2):
        assert cli_json("tag", tmp_path, "best", "--step=1")["sequence"] == 2
    assert "already names version 2" in cli("tag", tmp_path, "best", code=10).stderr
    assert cli_json("tag", tmp_path, "best", "--force")["step"] == 3
    with wp.Server(tmp_path) as origin, wp.Server(origin.url) as relay:
        assert wp.inspect(relay.url).tags["best"].step == 3
        wp.tag(tmp_path, "best", step=2, force=True)
        assert wp.inspect(relay.url).tags["best"].step == 2
    cli("tag", tmp_path, "best", "--delete")
    assert {path.parent.name for path in stored(tmp_path) ^ before} == {"moves"}
    assert list(wp.verify(tmp_path).tags) == ["twin"]
    with pytest.raises(wp.NotFound, match='no tag "best"'):
        wp.untag(tmp_path, "best")
    cli("sync", tmp_path, tmp_path / "model", "--tag=best", code=3)


def test_every_name_that_is_allowed_passes_through_servers(tmp_path):
    train(tmp_path / "stream", 6)
    names = ["a", "a.", "a..", "a..b", "A-_.9", "x" * 64]
    versions = {name: wp.tag(tmp_path / "stream", name, step=i) for i, name in enumerate(names)}
    with (
        wp.Server(tmp_path / "stream", connections=16) as origin,
        wp.Server(origin.url, connections=16) as relay,
    ):
        assert wp.inspect(relay.url).tags == versions
        for name, version in versions.items():
            assert wp.sync(relay.url, tmp_path / "model", tag=name).version == version


def test_a_step_that_became_no_version_is_an_error(tmp_path):
    with wp.Publisher(tmp_path) as publisher:
        for step in (0, 2):
            publisher.publish(Trainer(seed=step).step(), step)
    before = stored(tmp_path)
    with pytest.raises(wp.NotFound, match="no version at step 1"):
        wp.tag(tmp_path, "best", step=1)
    for name in ("", "12", "a/b", "../head", "a b", "é", "x" * 65):
        with pytest.raises(wp.InvalidArgument, match="start with a letter"):
            wp.tag(tmp_path, name)
    assert stored(tmp_path) == before


def test_tags_are_signed_and_cannot_be_swapped(tmp_path):
    for name in ("run", "other"):
        wp.keygen(tmp_path / name)
    url, trust = tmp_path / "stream", tmp_path / "run.pub"
    train(url, 2, sign_key=tmp_path / "run.key")
    with pytest.raises(wp.TrustError, match="needs a signing key"):
        wp.tag(url, "best")
    wp.tag(url, "forged", sign_key=tmp_path / "other.key", trust=trust)
    own = {"sign_key": tmp_path / "run.key"}
    with pytest.raises(wp.TrustError, match=r"moves/.* not trusted"):
        wp.tag(url, "worst", step=0, **own)
    assert not wp.prune(url, wp.Retention(grace=0), **own).removed
    wp.tag(url, "worst", step=0, trust=tmp_path / "other.pub", **own)
    shutil.copy(url / "tags/worst", url / "tags/best")
    for name in ("forged", "best"):
        with pytest.raises(wp.TrustError):
            wp.sync(url, tmp_path / "model", tag=name, trust=trust)
    assert list(wp.inspect(url, trust=trust).tags) == ["worst"]


def test_diff_and_profile_between_versions(tmp_path):
    url = tmp_path / "stream"
    steps = train(url, 6)
    wp.tag(url, "best", step=1)
    wp.merge(url, anchor=True)
    cli("diff", 4, "best", "--in", url, "-o", tmp_path / "patch")
    expected = wp.diff(steps[4], steps[1])
    assert (tmp_path / "patch").read_bytes() == bytes(expected)
    wp.prune(url, wp.Retention(1, 1, 0))
    for step in (1, 5):
        safetensors.torch.save_file(steps[step], tmp_path / f"{step}.safetensors")
    files = cli_json("profile", tmp_path / "1.safetensors", tmp_path / "5.safetensors")
    verdict = files["verdict"].replace("in a step", "in 4 steps")
    assert cli_json("profile", "best", 5, "--in", url)["verdict"] == verdict
    assert verdict in str(wp.profile(url, versions=["best", 5]))


@pytest.mark.parametrize("letter", ["x", "é", "中", "🙂"])
def test_the_limit_on_metadata_counts_bytes_of_utf8(letter, tmp_path):
    fitting = "x" * 2 + letter * (4092 // len(letter.encode()))
    with wp.Publisher(tmp_path) as publisher:
        publisher.publish(Trainer().step(), 0, metadata=fitting)
        for bad, cause in [(fitting + "x", "takes 4097 bytes"), ("\ud800", "surrogate")]:
            with pytest.raises(wp.InvalidArgument, match=cause):
                publisher.publish(Trainer().step(), 1, metadata=bad)
    assert [each.metadata for each in wp.inspect(tmp_path).versions] == [fitting]


def test_metadata(tmp_path):
    url, weights = tmp_path / "stream", Trainer().step()
    value = {"reward": 0.4, "note": "é\x1b[2J", "seed": 2**63, "losses": [1, None]}
    with wp.Publisher(url) as publisher:
        publisher.publish(weights, 0, metadata=value)
        publisher.publish(iter(weights.items()), 1, metadata={"reward": torch.tensor(0.5)})
        assert publisher.flush().metadata == {"reward": 0.5}
        for bad, cause in [(float("nan"), "range"), ({1}, "set"), ("x" * 5000, "limit is 4096")]:
            with pytest.raises(wp.InvalidArgument, match=cause):
                publisher.publish(weights, 2, metadata=bad)
        assert not publisher.publish(weights, 2).is_anchor
    safetensors.torch.save_file(weights, tmp_path / "file")
    cli("publish", tmp_path / "file", url, "--step=3", "--metadata={oops", code=2)
    cli("publish", tmp_path / "file", url, "--step=3", "--metadata=[\n0]")
    versions = wp.inspect(url).versions
    assert [each.metadata for each in versions] == [value, {"reward": 0.5}, None, [0]]
    assert len(set(versions)) == 4
    assert wp.Subscriber(url, weights).sync(step=0).version.metadata == value
    assert cli_json("inspect", url)["versions"][0]["metadata"] == value
    assert "\x1b" not in cli("inspect", url).stdout


@pytest.mark.parametrize(("flags", "shown"), [([], 10), (["--all"], 14)])
def test_a_terminal_gets_the_last_few_versions(tmp_path, flags, shown):
    train(tmp_path, 14)
    wp.tag(tmp_path, "first", step=0)
    ours, theirs = pty.openpty()
    subprocess.run([CLI, "inspect", tmp_path, *flags], stdout=theirs, check=True)
    text = ""
    while "tag first" not in text or not text.endswith("\n"):
        text += os.read(ours, 1 << 16).decode()
    assert text.count("\nversion ") == shown
    assert f"UTC; {json.dumps({'reward': 3.25}, separators=(',', ':'))}" in text
    assert cli("inspect", tmp_path).stdout.count("\nversion ") == 14
