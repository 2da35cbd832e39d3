"""A folder that is updated where it lies."""

import os
import re
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

import weightpulse as wp
from support.folders import contents, save
from support.programs import cli


def inodes(folder):
    return {path: path.stat().st_ino for path in folder.rglob("*.safetensors")}


def bytes_written():
    return int(re.findall(r"wchar: (\d+)", Path("/proc/self/io").read_text())[0])


@pytest.mark.parametrize("model", ["embedder", "sharded", "pipeline"])
def test_the_files_stay_and_become_the_published_ones(model, tmp_path):
    first = save(tmp_path / "first", model, 0)
    saved = [shutil.copytree(first, tmp_path / str(n)) for n in range(3)]
    for step in range(3):
        for file in saved[step].rglob("*.safetensors"):
            file.write_bytes(file.read_bytes()[:-1] + bytes([step]))
        wp.publish(saved[step], tmp_path / "stream", step)
    folder = shutil.copytree(saved[1], tmp_path / "worker")
    before = inodes(folder)
    cli("sync", tmp_path / "stream", folder, "--in-place", "--as-published")
    assert (contents(folder), inodes(folder)) == (contents(saved[2]), before)


def test_only_changed_pages_are_written_and_ties_hold_until_they_part(tmp_path):
    stream, folder = tmp_path / "stream", tmp_path / "worker"
    weights = {"model.embed_tokens.weight": torch.randn(1500, 1000), "frozen": torch.randn(10**6)}
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"]
    (tmp_path / "files").mkdir()
    (tmp_path / "files/config.json").write_text('{"tie_word_embeddings": true}')
    publisher = wp.Publisher(stream, files=tmp_path / "files")
    publisher.publish(weights, 0)
    wp.sync(stream, folder, in_place=True)
    before = inodes(folder)
    for step in (1, 2):
        weights["lm_head.weight"][[0, 524, 1499], [0, 288, 999]] += 1
        publisher.publish(weights, step)
    written = bytes_written()
    assert wp.sync(stream, folder, in_place=True).patches == 2
    assert bytes_written() - written < 30_000
    assert (wp.digest(folder), inodes(folder)) == (wp.digest(weights), before)
    assert "lm_head.weight" not in safetensors.torch.load_file(folder / "model.safetensors")

    weights["lm_head.weight"] = weights["lm_head.weight"].index_fill(0, torch.tensor(7), 0)
    publisher.publish(weights, 3)
    wp.sync(stream, folder, in_place=True)
    assert wp.digest(folder) == wp.digest(weights)


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_it_never_writes_through_a_link(link, steps, tmp_path):
    cached, folder = steps[0][0], tmp_path / "worker"
    for step in (0, 1):
        wp.publish(steps[step][0], tmp_path / "stream", step)
    folder.mkdir()
    link(cached, folder / "model.safetensors")
    before = cached.read_bytes()
    assert wp.sync(tmp_path / "stream", folder, in_place=True).patches == 1
    assert (cached.read_bytes(), wp.digest(folder)) == (before, wp.digest(steps[1][0]))


@pytest.mark.parametrize(("held", "is_damaged"), [(0, False), (2, False), (1, True)])
def test_a_journal_that_does_not_fit_changes_nothing(held, is_damaged, steps, tmp_path):
    stream, folder = tmp_path / "stream", tmp_path / "worker"
    wp.publish(steps[held][0], stream, held)
    wp.sync(stream, folder)
    journal = folder / ".weightpulse.journal"
    cli("diff", steps[0][0], steps[1][0], "--codec=absolute", "-o", journal)
    if is_damaged:
        journal.write_bytes(journal.read_bytes()[:-1])
    before = contents(folder), inodes(folder)
    assert not wp.sync(stream, folder, in_place=True).repaired
    assert not journal.exists()
    assert (contents(folder), inodes(folder)) == before


def test_damaged_weights_are_repaired(steps, tmp_path):
    stream, folder = tmp_path / "stream", tmp_path / "worker"
    for step in (0, 1):
        wp.publish(steps[step][0], stream, step)
    wp.sync(stream, folder, step=0)
    damaged = bytearray((folder / "model.safetensors").read_bytes())
    damaged[-1] ^= 1
    (folder / "model.safetensors").write_bytes(damaged)
    assert wp.sync(stream, folder, in_place=True).repaired
    assert wp.digest(folder) == wp.digest(steps[1][0])
