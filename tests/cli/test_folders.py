"""A sync destroys nothing, and locks and memory stay sound around hooks and forks."""

import json
import multiprocessing
import os
import shutil
import subprocess
import threading
import time

import numpy as np
import pytest
import safetensors.numpy
import torch

import weightpulse as wp
from support.folders import contents
from support.programs import CLI, cli, running, wait_for
from support.streams import Run

FORK = multiprocessing.get_context("fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


@pytest.mark.parametrize("layout", ["file", "shards", "links"])
def test_an_unrelated_model_is_moved_aside(layout, steps, tmp_path):
    run, folder = Run(tmp_path / "stream").publish(), tmp_path / "model"
    if layout == "shards":
        shutil.copytree(steps[0][1], folder)
    else:
        folder.mkdir()
        (folder / "config.json").write_text('{"step": 0}')
        if layout == "file":
            shutil.copy(steps[0][0], folder / "model.safetensors")
        else:
            (folder / "model.safetensors").symlink_to(f"../{steps[0][0].name}")
    (folder / "replaced-model").mkdir()
    assert "replaced-model-2" in cli("sync", tmp_path / "stream", folder).stderr
    assert wp.digest(folder) == run.digests[0]
    assert wp.digest(folder / "replaced-model-2") == wp.digest(steps[0][0])
    assert (folder / "replaced-model-2/config.json").read_text() == '{"step": 0}'
    assert not (folder / "config.json").exists()


@pytest.mark.parametrize("flags", [[], ["--in-place"]])
@pytest.mark.parametrize("mine", ["a fine-tune", "more tensors", "cut short", "pickled"])
def test_weights_that_the_stream_cannot_give_back_are_kept(mine, flags, tmp_path):
    folder, files = tmp_path / "model", tmp_path / "files"
    for each in (folder, files):
        each.mkdir()
        (each / "config.json").write_text(json.dumps(each.name))
    (folder / "vocab.txt").write_text("only in the folder")
    run = Run(tmp_path / "stream", files=files).publish()
    own = {**run.weights, "head": np.ones(3)} if mine == "more tensors" else run.blank()
    file = folder / ("pytorch_model.bin" if mine == "pickled" else "model.safetensors")
    file.write_bytes(safetensors.numpy.save(own)[: 999 if mine == "cut short" else None])
    before = contents(folder)
    sync = ["sync", tmp_path / "stream", folder, *flags]
    run.publish()

    cli(*sync, "--exec-before=false", code=8)
    assert contents(folder) == before
    seen = f'--exec-before=cp -r "$WEIGHTPULSE_DIR" {tmp_path}/seen'
    assert "replaced-model" in cli(*sync, seen).stderr
    assert contents(folder / "replaced-model") == contents(tmp_path / "seen") == before
    assert wp.digest(folder) == run.digests[1]
    assert (folder / "config.json").read_text() == '"files"'
    assert (folder / "vocab.txt").read_text() == "only in the folder"


def test_shards_that_come_into_a_synced_folder_are_kept(steps, tmp_path):
    run, folder = Run(tmp_path / "stream").publish(), tmp_path / "model"
    wp.sync(tmp_path / "stream", folder)
    shutil.copytree(steps[0][1], folder, dirs_exist_ok=True)
    wp.sync(tmp_path / "stream", folder)
    assert wp.digest(folder) == run.digests[0]
    assert wp.digest(folder / "replaced-model") == wp.digest(steps[0][1])


def test_the_file_behind_a_link_stays_for_as_long_as_the_link(tmp_path):
    run, folder = Run(tmp_path / "stream").publish(), tmp_path / "model"
    folder.mkdir()
    safetensors.numpy.save_file(run.weights, folder / "consolidated.safetensors")
    (folder / "model.safetensors").symlink_to("consolidated.safetensors")
    for step in range(2):
        wp.sync(tmp_path / "stream", folder)
        assert wp.digest(folder) == run.digests[step]
        assert (folder / "consolidated.safetensors").exists() == (step == 0)
        run.publish()


def test_a_config_without_weights_is_kept_if_it_is_overwritten(steps, tmp_path):
    wp.publish(steps[0][1], tmp_path / "stream", 0)
    folder = tmp_path / "model"
    folder.mkdir()
    for name in ("config.json", "train.py"):
        (folder / name).write_text("mine")
        (folder / name).chmod(0o600)
    wp.sync(tmp_path / "stream", folder)
    assert contents(folder / "replaced-model") == {"config.json": b"mine"}
    assert (folder / "replaced-model/config.json").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("is_a_version", [False, True])
def test_a_first_sync_keeps_each_side_file_that_it_overwrites(is_a_version, tmp_path):
    pipeline = {"_class_name": "P", "unet": ["diffusers", "U"], "tokenizer": ["transformers", "T"]}
    for owner, value in [("stream's", 1), ("mine", 1 if is_a_version else 2)]:
        for name in ("unet/config.json", "tokenizer/vocab.json"):
            (tmp_path / owner / name).parent.mkdir(parents=True)
            (tmp_path / owner / name).write_text(json.dumps({"owner": owner}))
        (tmp_path / owner / "model_index.json").write_text(json.dumps(pipeline))
        weights = tmp_path / owner / "unet/diffusion_pytorch_model.safetensors"
        safetensors.numpy.save_file({"w": np.full(99, value)}, weights)
    wp.publish(tmp_path / "stream's", tmp_path / "run", 0)
    wp.sync(tmp_path / "run", tmp_path / "mine")
    for name in ("unet/config.json", "tokenizer/vocab.json"):
        assert "mine" in (tmp_path / "mine/replaced-model" / name).read_text()
        assert "stream's" in (tmp_path / "mine" / name).read_text()


def test_an_adapter_stays_one_under_a_stream_that_names_no_files(tmp_path):
    run, folder = Run(tmp_path / "stream").publish(), tmp_path / "adapter"
    folder.mkdir()
    safetensors.numpy.save_file(run.weights, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text("{}")
    for _ in range(2):
        run.publish()
        wp.sync(tmp_path / "stream", folder)
        assert wp.digest(folder / "adapter_model.safetensors") == run.digests[-1]
        assert {path.name for path in folder.glob("[!.]*")} == {
            "adapter_config.json",
            "adapter_model.safetensors",
        }


def test_weights_that_a_hook_keeps_making_do_not_fill_the_disk(tmp_path):
    run, folder = Run(tmp_path / "stream"), tmp_path / "model"
    hook = '--exec=echo made > "$WEIGHTPULSE_DIR/pytorch_model.bin"'
    for code in (0, 0, 10):
        run.publish()
        said = cli("sync", tmp_path / "stream", folder, hook, code=code).stderr
    assert "has come back" in said
    assert wp.digest(folder) == run.digests[1]
    assert not (folder / "replaced-model-2").exists()


def test_a_folder_that_drops_its_hard_link_does_not_disturb_another(tmp_path):
    run, folder = Run(tmp_path / "stream").publish(), tmp_path / "model"
    wp.sync(tmp_path / "stream", folder)
    os.link(folder / "model.safetensors", tmp_path / "sibling")
    run.publish()
    # The new file is ready before the hook runs, so it is older unless it is written again.
    hook = f"--exec-before=rm {tmp_path}/sibling; sleep 0.05; touch {tmp_path}/hooked"
    cli("sync", tmp_path / "stream", folder, hook)
    assert wp.digest(folder) == run.digests[1]
    written, hooked = folder / "model.safetensors", tmp_path / "hooked"
    assert written.stat().st_mtime_ns < hooked.stat().st_mtime_ns


@pytest.mark.parametrize("anchor", [False, True])
def test_a_version_or_what_a_sync_wrote_is_replaced(anchor, tmp_path):
    run, folder = Run(tmp_path / "stream").publish(), tmp_path / "model"
    folder.mkdir()
    twins = {"twin": run.weights["w"]} if not anchor else {}
    safetensors.numpy.save_file(run.weights | twins, folder / "model.safetensors")
    run.publish(anchor=anchor)
    assert cli("sync", tmp_path / "stream", folder).stderr == ""
    run.publisher.publish({"other": np.ones(3)}, 2, anchor=True)
    assert cli("sync", tmp_path / "stream", folder).stderr == ""
    assert sorted(os.listdir(folder)) == [".weightpulse.json", "model.safetensors"]


@pytest.mark.parametrize("follows", [False, True])
def test_the_folder_stays_locked_through_its_hooks(follows, tmp_path):
    run, folder = Run(tmp_path / "stream").publish(), tmp_path / "model"
    sync = [CLI, "sync", tmp_path / "stream", folder]
    hook = f"touch {tmp_path}/started; until [ -e {tmp_path}/go ]; do sleep 0.05; done"
    with running(*sync, "--exec", hook, *["--follow"] * follows, stdout=subprocess.DEVNULL):
        wait_for((tmp_path / "started").exists)
        run.publish()
        with running(*sync, stdout=subprocess.DEVNULL) as second:
            time.sleep(1)
            assert (second.poll(), wp.digest(folder)) == (None, run.digests[0])
            (tmp_path / "go").touch()
            assert second.wait(60) == 0
    assert wp.digest(folder) == run.digests[1]


def test_a_hook_may_sync_its_own_folder_and_a_fork_inherits_no_lock(tmp_path):
    stream, folder, stop = tmp_path / "stream", tmp_path / "model", threading.Event()
    run, child = Run(stream).publish(), FORK.Process(target=time.sleep, args=(200,))

    def hook(_):
        wp.sync(stream, folder)
        child.start()
        stop.set()

    wp.follow(stream, folder, after_sync=hook, stop=stop)
    try:
        run.publish()
        cli("sync", stream, folder)
    finally:
        child.kill()
    assert wp.digest(folder) == run.digests[1]


def outcome_in_a_child(work):
    results = FORK.SimpleQueue()

    def call():
        try:
            results.put(repr(work()))
        except wp.Error as error:
            results.put(str(error))

    child = FORK.Process(target=call)
    child.start()
    child.join(30)
    child.kill()
    return None if results.empty() else results.get()


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_subscriber_works_after_a_fork_or_says_why_not(is_remote, tmp_path):
    run = Run(tmp_path).publish()
    with wp.Server(tmp_path, connections=16) as server:
        subscriber = wp.Subscriber(server.url if is_remote else tmp_path, run.blank())
        assert run.digests[0] in outcome_in_a_child(subscriber.sync)
        subscriber.sync()
        poller = threading.Thread(target=subscriber.fetch, args=(100,))
        poller.start()
        time.sleep(0.3)
        assert "forked" in outcome_in_a_child(lambda: subscriber.fetch(0.1))
        run.publish()
        poller.join()


def test_a_fork_during_a_commit_is_named(tmp_path):
    Run(tmp_path, codec="absolute").publish()
    subscriber, outcomes = wp.EngineSubscriber(tmp_path, framework="numpy"), []
    subscriber.fetch().commit(lambda: outcomes.append(outcome_in_a_child(subscriber.fetch)))
    assert "forked" in outcomes[0]


def test_a_storage_that_shrank_is_never_written(tmp_path):
    wp.Publisher(tmp_path).publish({"w": torch.ones(1000)}, 0)
    tensor = torch.zeros(1000)
    update = wp.Subscriber(tmp_path, {"w": tensor}).fetch()
    # The same address, with a storage that is 16 bytes short.
    whole = tensor.numpy()
    tensor.data = torch.from_numpy(whole[:-4])
    with pytest.raises(wp.InvalidArgument, match="shrunk"):
        update.commit()
    assert not whole.any()

    short = torch.zeros(1000)
    short.untyped_storage().resize_(16)
    with pytest.raises(wp.InvalidArgument, match="larger than its storage"):
        wp.Subscriber(tmp_path, {"w": short})

    array = np.zeros(1000, np.float32)
    update = wp.Subscriber(tmp_path, {"w": array[:]}).fetch()
    array.resize(996, refcheck=False)
    with pytest.raises(wp.InvalidArgument, match="shrunk"):
        update.commit()


@pytest.mark.long
def test_weights_that_one_header_cannot_list_become_shards(tmp_path):
    stream, folder = tmp_path / "stream", tmp_path / "model"
    weights = {str(i) + "n" * 34_000_000: np.zeros(4) for i in range(3)}
    with wp.Publisher(stream) as publisher:
        for step in range(2):
            next(iter(weights.values()))[step] = 1
            publisher.publish(weights, step)
            assert wp.sync(stream, folder).patches == step
    shards = set(
        json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"].values()
    )
    assert {path.name for path in folder.glob("*.safetensors")} == shards
    loaded = {}
    for shard in shards:
        loaded.update(safetensors.numpy.load_file(folder / shard))
    assert wp.digest(loaded) == wp.digest(weights)


@pytest.mark.parametrize("field", ["sequence", "highest", "step"])
@pytest.mark.parametrize("number", [1.5, 3e127])
def test_a_note_whose_count_is_no_whole_number_is_damaged(field, number, tmp_path):
    run, folder = Run(tmp_path / "stream").publish(), tmp_path / "model"
    wp.sync(tmp_path / "stream", folder)
    note = folder / ".weightpulse.json"
    note.write_text(json.dumps(json.loads(note.read_text()) | {field: number}))
    assert "is damaged" in cli("sync", tmp_path / "stream", folder).stderr
    assert wp.digest(folder) == run.digests[0]
