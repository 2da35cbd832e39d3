"""Checkpoints as people really have them give the same result as a clean one."""

import json
import os
import shutil

import pytest
import safetensors
import safetensors.torch
import torch

import weightpulse as wp
from support.programs import cli

INDEX = "model.safetensors.index.json"


def in_a_cache(folder, weights):
    blobs = folder.parent / "blobs"
    blobs.mkdir()
    for number, path in enumerate(list(folder.iterdir())):
        path.rename(blobs / str(number))
        path.symlink_to(f"../blobs/{number}")


def hard_linked(folder, weights):
    shutil.copytree(folder, folder.parent / "blobs", copy_function=os.link)


def with_training_state(folder, weights):
    safetensors.torch.save_file({"exp_avg": torch.ones(3)}, folder / "optimizer.safetensors")
    (folder / "global_step7").mkdir()
    (folder / "trainer_state.json").write_text("{}")


def with_second_copies(folder, weights):
    safetensors.torch.save_file(
        {f"native.{name}": t for name, t in weights.items()}, folder / "consolidated.safetensors"
    )
    torch.save(weights, folder / "pytorch_model.bin")
    (folder / "._model.safetensors").write_bytes(b"\0\5\26\7")


def resharded(folder, weights):
    for path in folder.glob("*.safetensors"):
        path.unlink()
    shards = {name: f"part {number} é.safetensors" for number, name in enumerate(reversed(weights))}
    for name, shard in shards.items():
        safetensors.torch.save_file({name: weights[name]}, folder / shard)
    (folder / INDEX).write_text(
        json.dumps({"weight_map": shards, "metadata": {"a": [{"weight_map": 1}]}})
    )


def from_windows(folder, weights):
    text = json.dumps(json.loads((folder / INDEX).read_text()), indent=2)
    (folder / INDEX).write_text(text, encoding="utf-8-sig", newline="\r\n")


@pytest.mark.parametrize(
    "alter",
    [in_a_cache, hard_linked, with_training_state, with_second_copies, resharded, from_windows],
)
def test_an_untidy_folder(alter, steps, tmp_path):
    (old, clean), (new, _), _ = steps
    folder = shutil.copytree(clean, tmp_path / "mes modèles/été 7")
    alter(folder, safetensors.torch.load_file(old))
    blobs = {path: path.read_bytes() for path in folder.parent.glob("blobs/*")}
    cli("diff", old, new, "-o", tmp_path / "clean")
    cli("diff", folder, new, "-o", tmp_path / "untidy")
    assert (tmp_path / "untidy").read_bytes() == (tmp_path / "clean").read_bytes()
    cli("apply", folder, tmp_path / "clean", "-o", tmp_path / "out")
    cli("publish", folder, tmp_path / "stream", "--step=0")
    cli("publish", new, tmp_path / "stream", "--step=1", "--base", folder)
    assert not wp.sync(tmp_path / "stream", folder).from_anchor
    assert wp.digest(folder) == wp.digest(tmp_path / "out") == wp.digest(new)
    assert blobs == {path: path.read_bytes() for path in blobs}


ENTRY = '{"dtype":"I16","shape":[2],"data_offsets":[0,4]}'
HEADERS = [
    *(
        f'{before}{{"a":{ENTRY}}}{after}'
        for before, after in [
            ("", ""),
            (" ", "\n\t\r "),
            ("\ufeff", ""),
            ("", "\0"),
            ("", "{}"),
            ("", ","),
        ]
    ),
    *(
        f'{{"__metadata__":{value},"a":{ENTRY}}}'
        for value in ["null", "{}", '{"k":"v","k":"w"}', '{"k":1}', '{"k":null}', "[]", '"text"']
    ),
    *(
        f'{{"{name}":{ENTRY}}}'
        for name in ["", "../a", "\\u0061", "é", "\\ud83d\\ude00", "\\ud83d", "a\\u0000b", "a\nb"]
    ),
    *(
        f'{{"a":{ENTRY[:-1]},{more}}}}}'
        for more in ['"x":{"y":[1.5,null]}', '"x":1,"x":2', '"shape":[2]', '"x":NaN']
    ),
    *(
        f'{{"a":{ENTRY.replace("[2]", shape)}}}'
        for shape in ["[1,2,1]", "[2.0]", "[-2]", "[02]", "[]", "2", "[3]", "[2,]"]
    ),
    *(
        f'{{"a":{ENTRY.replace("[0,4]", place)}}}'
        for place in ["[4,0]", "[0,4,4]", "[0]", "[0,18446744073709551620]"]
    ),
    *(
        f'{{"a":{ENTRY},"e":{{"dtype":"F4","shape":{shape},"data_offsets":{place}}}}}'
        for shape, place in [
            ("[0]", "[0,0]"),
            ("[0,7]", "[4,4]"),
            ("[0]", "[2,2]"),
            ("[1]", "[4,4]"),
        ]
    ),
    f'{{"a":{ENTRY.replace("I16", "i16")}}}',
    '{"a":["I16",[2],[0,4]]}',
    '{"a":["I16",[2],[0,4],1]}',
    '{"a":{"dtype":{"I16":null},"shape":[2],"data_offsets":[0,4]}}',
    "{}",
]


@pytest.mark.parametrize("header", HEADERS)
def test_the_verdict_is_that_of_the_reference_reader(header, tmp_path):
    data = len(header.encode()).to_bytes(8, "little") + header.encode() + b"abcd"
    (tmp_path / "file").write_bytes(data)
    try:
        expected = {name: tuple(entry["shape"]) for name, entry in safetensors.deserialize(data)}
    except safetensors.SafetensorError:
        with pytest.raises((wp.CorruptData, wp.UnsupportedFormat)):
            wp.digest(tmp_path / "file")
        return
    wp.publish(tmp_path / "file", tmp_path / "stream", 0)
    assert {each.name: each.shape for each in wp.inspect(tmp_path / "stream").tensors} == expected


@pytest.mark.parametrize(
    ("name", "write", "words"),
    [
        ("pytorch_model.bin", lambda path: torch.save({}, path), "pickle"),
        (
            "old.pt",
            lambda path: torch.save({}, path, _use_new_zipfile_serialization=False),
            "pickle",
        ),
        ("model.ckpt", lambda path: torch.save({}, path), "pickle"),
        (
            "model.safetensors",
            lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"),
            "git lfs pull",
        ),
    ],
)
def test_another_kind_of_file_is_named_with_its_remedy(name, write, words, tmp_path):
    write(tmp_path / name)
    for path in (tmp_path / name, tmp_path):
        message = cli("digest", path, code=7).stderr
        assert all(part in message for part in (name, words, "safetensors"))
