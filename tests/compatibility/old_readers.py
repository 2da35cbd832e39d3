"""The release's own reader, `merge` and `prune`, on streams that this build writes.

`make test-release` builds the release and runs this.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch

import weightpulse as wp
from support.folders import save
from support.models import build, held, load, nudge
from support.programs import ROOT, isolated
from support.weights import Trainer, bits

RELEASED = Path(os.environ["WEIGHTPULSE_RELEASE"], "bin/weightpulse")


def released(*arguments, code=0):
    result = subprocess.run([RELEASED, *map(str, arguments)], capture_output=True, text=True)
    assert result.returncode == code, result.stderr
    return result


def expect_at(stream, step, digest, *keys):
    folder = stream.with_name(f"worker-{stream.name}")
    released("sync", stream, folder, "--step", step, *keys)
    assert wp.digest(folder) == digest


@pytest.mark.parametrize("codec", ["relative", "absolute"])
@pytest.mark.parametrize("protected", [False, True])
def test_it_reads_merges_prunes_and_continues_a_new_stream(tmp_path, codec, protected):
    wp.keygen(tmp_path / "run")
    keys = (
        {"sign_key": tmp_path / "run.key", "secret": tmp_path / "run.secret"} if protected else {}
    )
    reading = ["--trust", tmp_path / "run.pub", "--secret", tmp_path / "run.secret"] * protected
    writing = reading + ["--sign-key", tmp_path / "run.key"] * protected
    (tmp_path / "files").mkdir()
    (tmp_path / "files/config.json").write_text("{}")
    stream, trainer, digests = tmp_path / "stream", Trainer(), []
    retention = wp.Retention(versions=30, anchors=1, grace=0)
    with wp.Publisher(
        stream, codec=codec, files=tmp_path / "files", retention=retention, **keys
    ) as publisher:
        for step in range(60):
            weights = trainer.step()
            given = iter(weights.items()) if step % 3 else weights
            digests.append(publisher.publish(given, step, anchor=step == 40).digest)
    wp.merge(stream, spans=[4], **keys)
    released("verify", stream, *reading)
    for version in wp.inspect(stream, **keys).versions:
        expect_at(stream, version.step, digests[version.step], *reading)
    if protected:
        assert "secret" in released("sync", stream, tmp_path / "other", code=11).stderr

    released("merge", stream, "--span=2", "--anchor", *writing)
    pruning = ["--keep-versions=5", "--keep-anchors=1", "--grace=0"]
    released("prune", stream, *pruning, *writing)
    assert 5 <= len(wp.verify(stream, **keys).versions) <= 20
    safetensors.torch.save_file(trainer.step(), tmp_path / "next.safetensors")
    released("publish", tmp_path / "next.safetensors", stream, "--step=60", *writing)
    assert not wp.Publisher(stream, **keys).publish(trainer.step(), 61).is_anchor
    # The folder that the release kept goes on by patches too.
    assert not wp.sync(stream, tmp_path / "worker-stream", **keys).from_anchor
    kept = safetensors.torch.load_file(tmp_path / "worker-stream/model.safetensors")
    assert bits(kept) == bits(trainer.weights())
    assert (tmp_path / "worker-stream/config.json").read_text() == "{}"
    expect_at(stream, 61, wp.digest(trainer.weights()), *reading)


def test_it_reads_and_prunes_what_several_ranks_wrote(tmp_path):
    stream = tmp_path / "stream"
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    isolated(sys.executable, *launch, ROOT / "examples/fsdp_trainer.py", stream)
    for version in wp.inspect(stream).versions[::6]:
        expect_at(stream, version.step, version.digest)
    wp.merge(stream, anchor=True)
    released("prune", stream, "--keep-versions=1", "--keep-anchors=1", "--grace=0")
    (newest,) = wp.verify(stream).versions
    expect_at(stream, newest.step, newest.digest)


def test_its_merge_and_prune_spare_a_tag(tmp_path):
    stream, trainer = tmp_path / "stream", Trainer()
    with wp.Publisher(stream) as publisher:
        for step in range(20):
            publisher.publish(trainer.step(), step, metadata={"step": step})
    wp.tag(stream, "first", step=1)
    best = wp.tag(stream, "best", step=3)
    wp.sync(stream, tmp_path / "folder", name="worker")
    released("merge", stream, "--span=2", "--anchor")
    released("prune", stream, "--keep-versions=1", "--keep-anchors=1", "--grace=0")
    assert len(wp.verify(stream).versions) == 1
    for command in (
        ["sync", stream, tmp_path / "old", "--tag=best"],
        ["tag", stream, "best", "--force"],
        ["tag", stream, "first", "--delete"],
    ):
        assert "upgrade weightpulse" in released(*command, code=7).stderr
    wp.sync(stream, tmp_path / "folder", tag="best")
    assert wp.digest(tmp_path / "folder") == best.digest
    expect_at(stream, 19, wp.digest(trainer.weights()))


def test_its_tags_are_read_moved_and_deleted(tmp_path):
    stream, trainer = tmp_path / "stream", Trainer()
    with wp.Publisher(stream) as publisher:
        digests = [publisher.publish(trainer.step(), step).digest for step in range(4)]
    for name in ("moved", "deleted", "theirs"):
        released("tag", stream, name, "--step=1")
    assert wp.sync(stream, tmp_path / "folder", tag="moved").version.digest == digests[1]
    wp.tag(stream, "moved", step=0, force=True)
    wp.untag(stream, "deleted")
    wp.prune(stream, wp.Retention(grace=0))
    released("sync", stream, tmp_path / "old", "--tag=theirs")
    released("tag", stream, "theirs", "--delete")
    assert not list(stream.glob("objects/9*"))
    assert wp.verify(stream).tags.keys() == {"moved"}
    assert not wp.sync(stream, tmp_path / "folder", tag="moved").from_anchor
    assert wp.digest(tmp_path / "folder") == digests[0]


def test_it_refuses_a_stream_that_begins_with_no_anchor(tmp_path):
    trainer = Trainer()
    safetensors.torch.save_file(trainer.weights(), tmp_path / "start.safetensors")
    for name, options in {
        "started": {"start_from": tmp_path / "start.safetensors"},
        "late": {"background": True},
    }.items():
        with wp.Publisher(tmp_path / name, **options) as publisher:
            for step in range(3):
                publisher.publish(trainer.step(), step)
        for command in (["sync", tmp_path / name, tmp_path / "out"], ["prune", tmp_path / name]):
            assert "upgrade weightpulse" in released(*command, code=7).stderr
    with wp.Publisher(tmp_path / "anchored", background=True) as publisher:
        publisher.publish(trainer.weights(), 0, anchor=True)
    expect_at(tmp_path / "anchored", 0, wp.digest(trainer.weights()))


def test_it_applies_a_new_patch(tmp_path):
    old, new = {"w": torch.zeros(99)}, {"w": torch.arange(99.0)}
    safetensors.torch.save_file(old, tmp_path / "old")
    (tmp_path / "patch").write_bytes(bytes(wp.diff(old, new)))
    released("apply", tmp_path / "old", tmp_path / "patch", "-o", tmp_path / "new")
    assert bits(safetensors.torch.load_file(tmp_path / "new")) == bits(new)


def test_it_reads_the_stream_of_a_module_and_its_prune_loses_no_weights(tmp_path):
    trainer, worker, stream = build("moe"), build("moe"), tmp_path / "stream"
    with wp.Publisher(stream) as publisher:
        for step in range(3):
            publisher.publish(nudge(trainer), step)
    wp.merge(stream, anchor=True)
    released("prune", stream, "--keep-versions=1", "--keep-anchors=1", "--grace=0")
    released("sync", stream, tmp_path / "folder")
    wp.Subscriber(stream, worker.state_dict()).sync()
    assert held(worker) == held(load("moe", tmp_path / "folder")) == held(trainer)


def test_it_reads_shards_and_subfolders(tmp_path):
    for kind in ("sharded", "embedder", "pipeline"):
        first = wp.publish(save(tmp_path / kind, kind, 0), tmp_path / kind.upper(), 0)
        expect_at(tmp_path / kind.upper(), 0, first.digest)

    # A stream that it began goes on as it was.
    released("publish", tmp_path / "embedder", tmp_path / "old", "--step=0")
    published = wp.publish(save(tmp_path / "next", "embedder", 1), tmp_path / "old", 1)
    assert not published.is_anchor
    expect_at(tmp_path / "old", 1, published.digest)
