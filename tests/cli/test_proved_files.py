"""A sync writes only the files that it proved, and a half-written model passes for nothing."""

import itertools
import json
import os
import re
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import weightpulse as wp
from support import ggufs
from support.programs import CLI, cli, cli_json, cut_short, running, wait_for

# Each is run as a hook. $FILE has the worker's weights, and $OTHER those of another version.
MEDDLING = {
    "renamed over": 'cp "$OTHER" incoming && mv incoming "$FILE"',
    "overwritten": 'cat "$OTHER" > "$FILE"',
    "backdated": 'touch -r "$FILE" t; cat "$OTHER" > "$FILE"; touch -r t "$FILE"',
    "cut short": 'truncate -s -999 "$FILE"',
    "removed": 'rm "$FILE"',
    "linked": 'ln "$FILE" backup',
    "made a link": 'mv "$FILE" backup && ln -s "$PWD/backup" "$FILE"',
    "swapped with its folder": 'mv worker old && cp -r old worker && cp "$OTHER" "$FILE"',
    "touched": 'touch "$FILE"',
}


class Worker:
    """A stream of three steps, and a folder or a GGUF file that holds the second."""

    def __init__(self, kind, root):
        self.stream, self.steps = root / "stream", [root / f"{n}.{kind}" for n in range(3)]
        self.file = root / f"worker/model.{kind}"
        self.target = self.file if kind == "gguf" else self.file.parent
        weights = np.random.default_rng(0).integers(0, 256, 400_000, np.uint8)
        for step, path in enumerate(self.steps):
            weights[step::999] += 1
            if kind == "gguf":
                ggufs.write(path, step, rows=4000)
            else:
                safetensors.numpy.save_file({"w": weights}, path)
            wp.publish(path, self.stream, step)
        wp.sync(self.stream, self.target, step=1)
        self.sync = ["sync", self.stream, self.target]
        self.hooks = {"cwd": root, "env": {**os.environ, "FILE": self.file, "OTHER": self.steps[0]}}

    def holds(self, step):
        return wp.digest(self.target) == wp.digest(self.steps[step])

    def leave_half_written(self):
        cut_short(*self.sync, "--in-place", "--threads=1", at=self.file.stat().st_size // 2)


@pytest.fixture(params=["safetensors", "gguf"])
def worker(request, tmp_path):
    return Worker(request.param, tmp_path)


@pytest.mark.parametrize(
    ("worker", "how"),
    [
        *itertools.product(["safetensors", "gguf"], ["replaced", "in place", "recovered"]),
        ("safetensors", "already held"),
    ],
    indirect=["worker"],
)
@pytest.mark.parametrize("meddling", MEDDLING)
def test_the_hook_before_may_do_anything_to_the_file(meddling, how, worker, tmp_path):
    is_gguf, flags = worker.file.suffix == ".gguf", ["--in-place"] * (how == "in place")
    if how == "already held":
        shutil.copy(worker.steps[2], worker.file)
    if how == "recovered":
        worker.leave_half_written()
    before = worker.file.read_bytes()
    is_refused = is_gguf and flags and meddling in ("cut short", "linked", "made a link")
    hooks = [f"--exec-before={MEDDLING[meddling]}; echo >> drains", "--exec=touch resumed"]
    cli(*worker.sync, *flags, *hooks, code=10 if is_refused else 0, **worker.hooks)
    assert is_refused or worker.holds(2)
    assert (tmp_path / "resumed").exists() == (not is_refused)
    assert (tmp_path / "drains").read_text() == "\n"
    if "backup" in MEDDLING[meddling]:
        assert (tmp_path / "backup").read_bytes() == before


def test_a_fine_tune_that_the_hook_puts_there_is_kept_too(worker, tmp_path):
    shutil.rmtree(tmp_path / "worker")
    mine = bytearray(worker.steps[0].read_bytes())
    mine[-999] ^= 1
    worker.steps[0].write_bytes(mine)
    cli(*worker.sync, '--exec-before=cp "$OTHER" "$FILE"', **worker.hooks)
    assert worker.holds(2)
    assert (tmp_path / "worker/replaced-model" / worker.file.name).read_bytes() == mine


def test_a_half_written_model_is_refused_by_every_reader(worker, tmp_path):
    worker.leave_half_written()
    copy, out = shutil.copy(worker.file, tmp_path), tmp_path / "out"
    cli("diff", *worker.steps[1:], "-o", tmp_path / "patch")
    for path in (worker.target, worker.file, copy):
        for arguments in [
            ["digest", path],
            ["inspect", path],
            ["publish", path, out, "--step=0"],
            ["anchor", path, "-o", out],
            ["diff", worker.steps[0], path, "-o", out],
            ["apply", path, tmp_path / "patch", "-o", out],
            ["profile", worker.steps[0], path],
        ]:
            assert "`weightpulse sync` will finish it" in cli(*arguments, code=6).stderr
    assert not out.exists()
    assert not cli_json(*worker.sync)["from_anchor"]
    assert worker.holds(2)


def test_no_loader_takes_a_half_written_folder_whatever_its_config(tmp_path):
    worker = Worker("safetensors", tmp_path)
    (worker.target / "config.json").write_text("{}")
    worker.leave_half_written()
    with pytest.raises(safetensors.SafetensorError):
        safetensors.numpy.load_file(worker.file)
    with pytest.raises(wp.CorruptData, match="cut short"):
        wp.Publisher(tmp_path / "onward", files=worker.target)
    wp.sync(worker.stream, worker.target)
    assert wp.digest(safetensors.numpy.load_file(worker.file)) == wp.digest(worker.steps[2])


@pytest.mark.parametrize("has_mark", [False, True])
def test_either_the_mark_or_the_journal_tells_of_a_mixture(has_mark, tmp_path):
    worker = Worker("safetensors", tmp_path)
    worker.leave_half_written()
    (worker.target / ".weightpulse.next").unlink()
    if has_mark:
        (worker.target / ".weightpulse.journal").unlink()
    else:
        with worker.file.open("r+b") as file:
            os.pwrite(file.fileno(), bytes(4), 4)
    cli("digest", worker.target, code=6)
    assert wp.sync(worker.stream, worker.target, in_place=True).from_anchor == has_mark
    assert worker.holds(2)


def test_a_half_written_model_keeps_to_its_stream_until_the_named_notes_go(worker, tmp_path):
    worker.leave_half_written()
    wp.publish(worker.steps[0], tmp_path / "other", 0)
    refusal = cli("sync", tmp_path / "other", worker.target, code=10).stderr
    for note in re.findall('"(.*?)"', refusal.partition("delete")[2]):
        Path(note).unlink(missing_ok=True)
    wp.sync(tmp_path / "other", worker.target)
    assert worker.holds(0)


def reported(stream):
    return [each["sequence"] for each in cli_json("status", stream)["workers"]]


def test_a_follower_whose_files_are_lost_reports_no_version(worker, tmp_path):
    hook = f"--exec-before=test ! -e {tmp_path}/refuse"
    with running(CLI, *worker.sync, "--follow", "--name=w", hook):
        wait_for(lambda: reported(worker.stream) == [3])
        (tmp_path / "refuse").touch()
        worker.file.unlink()
        wp.publish(worker.steps[0], worker.stream, 3)
        wait_for(lambda: not reported(worker.stream)[0])
        (tmp_path / "refuse").unlink()
        wait_for(lambda: reported(worker.stream) == [4])
    assert worker.holds(0)


def test_a_hook_is_tried_again_only_over_the_right_weights(worker, tmp_path):
    log, stop = tmp_path / "log", threading.Event()
    command = (
        f"test -e {tmp_path}/failed || {{ cp {worker.steps[0]} {worker.file}; "
        f"touch {tmp_path}/failed; exit 1; }}; {CLI} digest {worker.target} >> {log}"
    )
    options = {"command": command, "stop": stop}
    follower = threading.Thread(target=wp.follow, args=worker.sync[1:], kwargs=options)
    follower.start()
    try:
        wait_for(lambda: log.exists() and log.read_text())
    finally:
        stop.set()
        follower.join()
    assert log.read_text().split() == [wp.digest(worker.steps[2])]


@pytest.mark.parametrize("damage", ["empty", "cut short", "no stream", "no digest"])
def test_a_damaged_note_is_an_error_where_signatures_count(damage, worker, tmp_path):
    signed = tmp_path / "signed"
    wp.keygen(tmp_path / "run")
    wp.publish(worker.steps[0], signed, 0, sign_key=tmp_path / "run.key")
    (note,) = (tmp_path / "worker").rglob(".weightpulse.json")
    fields = json.loads(note.read_text())
    texts = {
        "empty": "",
        "cut short": note.read_text()[:-9],
        "no stream": json.dumps(fields | {"stream": ""}),
        "no digest": json.dumps(fields | {"digest": "x"}),
    }
    note.write_text(texts[damage])
    refusal = cli("sync", signed, worker.target, "--trust", tmp_path / "run.pub", code=11).stderr
    assert f'{note}" is damaged' in refusal
    assert worker.holds(1)
    assert cli(*worker.sync).stderr.count("is damaged") == 1
    assert worker.holds(2)
