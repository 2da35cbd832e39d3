"""All of a folder arrives, and nothing stale stays where a loader would find it."""

import json
import shutil
import threading

import numpy as np
import pytest
import safetensors
import safetensors.numpy

import weightpulse as wp
from support.folders import MODELS, contents, save
from support.programs import cli

every_kind = pytest.mark.parametrize("kind", MODELS)


@pytest.fixture
def saved(kind, tmp_path):
    folders = [save(tmp_path / f"step-{step}", kind, step) for step in range(2)]
    for step, folder in enumerate(folders):
        assert cli("publish", folder, tmp_path / "stream", "--step", step).stderr == ""
    return folders


@every_kind
def test_by_default_each_model_becomes_one_file(kind, saved, tmp_path):
    for folder in (tmp_path / "fresh", shutil.copytree(saved[0], tmp_path / "started")):
        assert wp.sync(tmp_path / "stream", folder).from_anchor == (folder.name == "fresh")
        assert wp.digest(folder) == wp.digest(saved[1])
        if folder.name == "started":
            overwritten = contents(folder / "replaced-model")
            assert set(overwritten.values()) == {b'{"step": 0}'}
            shutil.rmtree(folder / "replaced-model")
        found = contents(folder)
        for model in MODELS[kind]:
            with safetensors.safe_open(folder / f"{model}.safetensors", "np") as file:
                assert file.metadata() == {"format": "pt", "step": "1"}
                assert file.get_tensor("w0")[0] == 0
            del found[f"{model}.safetensors"]
        assert found == {n: b for n, b in contents(saved[1]).items() if "safetensors" not in n}


@every_kind
def test_as_published_and_from_apply_every_file_comes_back(saved, tmp_path):
    stream, folder = tmp_path / "stream", tmp_path / "folder"
    for step in (0, 1):
        wp.sync(stream, folder, step=step)
        assert cli("sync", stream, folder, "--as-published", "--step", step).stderr == ""
        assert contents(folder) == contents(saved[step])
    stop = threading.Event()
    wp.follow(
        stream, tmp_path / "new", as_published=True, stop=stop, after_sync=lambda _: stop.set()
    )
    assert contents(tmp_path / "new") == contents(saved[1])

    cli("diff", *saved, "-o", tmp_path / "patch")
    cli("apply", saved[0], tmp_path / "patch", "-o", tmp_path / "applied")
    assert contents(tmp_path / "applied").keys() == contents(saved[1]).keys()
    assert wp.digest(tmp_path / "applied") == wp.digest(saved[1])


def test_as_published_with_a_cast_or_a_lone_file(tmp_path):
    saved = save(tmp_path / "saved", "sharded", 0)
    wp.publish(saved, tmp_path / "cast", 0, dtype="float16")
    wp.sync(tmp_path / "cast", tmp_path / "narrow", as_published=True)
    assert contents(tmp_path / "narrow").keys() == contents(saved).keys()
    assert wp.digest(tmp_path / "narrow") == wp.digest(saved, dtype="float16")

    file = tmp_path / "mine.safetensors"
    safetensors.numpy.save_file({"w": np.ones(3)}, file)
    wp.publish(file, tmp_path / "lone", 0)
    wp.sync(tmp_path / "lone", tmp_path / "out")
    wp.sync(tmp_path / "lone", tmp_path / "out", as_published=True)
    assert contents(tmp_path / "out") == {file.name: file.read_bytes()}


@pytest.mark.parametrize("kind", ["sharded"])
def test_lost_headers_cost_only_what_they_hold(saved, tmp_path):
    stream = tmp_path / "stream"
    (stream / json.loads((stream / "head").read_bytes().split(b"\n")[1])["headers"]["key"]).unlink()
    assert "metadata" in cli("sync", stream, tmp_path / "out").stderr
    assert wp.digest(tmp_path / "out") == wp.digest(saved[1])
    assert "is missing" in cli("sync", stream, tmp_path / "out", "--as-published", code=3).stderr


@pytest.mark.parametrize("kind", ["embedder"])
def test_stale_files_are_moved_aside_and_linked_subfolders_refused(saved, tmp_path):
    folder = shutil.copytree(saved[0], tmp_path / "folder")
    stale = [
        "pytorch_model.bin",
        "consolidated.safetensors",
        "adapter_config.json",
        "2_Dense/x.safetensors",
    ]
    harmless = ["optimizer.pt", "training_args.bin", "model.gguf"]
    aside = folder / "replaced-model"
    for overwritten in (["config.json", "2_Dense/config.json"], []):
        for name in stale + harmless:
            (folder / name).write_text(name)
        assert aside.name in cli("sync", tmp_path / "stream", folder).stderr
        kept = {name: name.encode() for name in stale}
        assert contents(aside) == kept | dict.fromkeys(overwritten, b'{"step": 0}')
        shutil.rmtree(aside)
        assert [name for name in stale + harmless if (folder / name).exists()] == harmless
        assert wp.digest(folder) == wp.digest(saved[1])

    before = contents(saved[0])
    (tmp_path / "linked").mkdir()
    (tmp_path / "linked/2_Dense").symlink_to(saved[0] / "2_Dense")
    assert "link" in cli("sync", tmp_path / "stream", tmp_path / "linked", code=2).stderr
    assert contents(saved[0]) == before


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("modules.json", b'[{"path": "../other"}]', "not a subfolder"),
        ("modules.json", b"[{", "not valid JSON"),
        ("1_Pooling/pytorch_model.bin", b"PK\x03\x04" + bytes(99), "pickle"),
    ],
)
def test_a_folder_that_cannot_travel_whole_is_refused(name, content, words, tmp_path):
    folder = save(tmp_path / "folder", "embedder", 0)
    (folder / name).write_bytes(content)
    for call in (wp.digest, lambda path: wp.publish(path, tmp_path / "stream", 0)):
        with pytest.raises(wp.Error, match=words):
            call(folder)


def test_a_manifest_as_editors_save_it_and_a_router(tmp_path):
    folder = save(tmp_path / "folder", "embedder", 0)
    clean = wp.digest(folder)
    (folder / "modules.json").write_bytes(
        b'\xef\xbb\xbf[\r\n{"path": "./2_Dense"}, {"path": "."}]\r\n'
    )
    assert wp.digest(folder) == clean
    (folder / "modules.json").write_text('[{"path": ""}]')
    assert wp.digest(folder) != clean
    (folder / "router_config.json").write_text('{"types": {"2_Dense": "Dense"}}')
    assert wp.digest(folder) == clean


def test_a_stream_without_subfolders_needs_an_anchor_and_a_patch_still_applies(tmp_path):
    folders = [save(tmp_path / str(step), "embedder", step) for step in range(2)]
    tops = [
        {
            n: t
            for file in each.glob("*.safetensors")
            for n, t in safetensors.numpy.load_file(file).items()
        }
        for each in folders
    ]
    wp.Publisher(tmp_path / "stream").publish(tops[0], 0)
    with pytest.raises(wp.SchemaMismatch, match=r"2_Dense.*publish an anchor"):
        wp.publish(folders[1], tmp_path / "stream", 1)
    assert wp.publish(folders[1], tmp_path / "stream", 3, anchor=True).digest == wp.digest(
        folders[1]
    )

    (tmp_path / "patch").write_bytes(bytes(wp.diff(*tops)))
    cli("apply", folders[0], tmp_path / "patch", "-o", tmp_path / "applied")
    assert wp.digest(tmp_path / "applied") == wp.digest(tops[1])


def test_weights_that_would_stay_behind_are_refused(tmp_path):
    folder = save(tmp_path / "folder", "embedder", 0)
    with pytest.raises(wp.InvalidArgument, match="2_Dense"):
        wp.Publisher(tmp_path / "run", files=folder).publish({"w": np.ones(3)}, 0)
    safetensors.numpy.save_file({"w": np.ones(3)}, folder / "value_head.safetensors")
    with pytest.raises(wp.InvalidArgument, match="value_head"):
        wp.publish(folder, tmp_path / "run", 0)
    (folder / "value_head.safetensors").rename(folder / "consolidated.safetensors")
    assert wp.publish(folder, tmp_path / "run", 0).sequence == 1
