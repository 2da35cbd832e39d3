import json
import os
import pty
import resource
import shutil
import subprocess

import pytest

import weightpulse as wp
from support.programs import CLI, cli, cli_json


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("codec", ["relative", "absolute"])
def test_files_and_folders_come_back_byte_for_byte(steps, tmp_path, codec):
    inputs = contents(tmp_path)
    patches = [tmp_path / "1.wp", tmp_path / "2.wp"]
    cli("diff", steps[0][0], steps[1][0], "-o", patches[0], "--codec", codec)
    report = cli_json(
        "diff", steps[1][1], steps[2][0], "-o", patches[1], "--codec", codec, "--threads", 1
    )
    assert (report["bytes"], report["target"]) == (
        patches[1].stat().st_size,
        wp.digest(steps[2][1]),
    )

    cli("apply", steps[0][0], *patches, "-o", tmp_path / "out.safetensors")
    assert (tmp_path / "out.safetensors").read_bytes() == steps[2][0].read_bytes()
    cli("apply", steps[0][1], *patches, "-o", tmp_path / "out")
    assert {path.name for path in (tmp_path / "out").iterdir()} == {
        path.name for path in steps[0][1].iterdir()
    } - {"optimizer.pt"}
    for shard in steps[2][1].glob("*.safetensors"):
        assert (tmp_path / "out" / shard.name).read_bytes() == shard.read_bytes()
    assert cli("digest", tmp_path / "out").stdout == report["target"] + "\n"
    assert inputs.items() <= contents(tmp_path).items()


def test_anchors_inspect_and_verify(steps, tmp_path):
    anchor, patch = tmp_path / "anchor.wp", tmp_path / "patch.wp"
    cli("anchor", steps[0][1], "-o", anchor)
    cli("diff", steps[0][0], steps[1][0], "-o", patch)
    assert (
        cli_json("apply", anchor, patch, "-o", tmp_path / "out")["digest"]
        == wp.digest(steps[1][0])
        == wp.digest(tmp_path / "out")
    )
    assert [cli_json("inspect", path)["kind"] for path in (anchor, patch, steps[0][1])] == [
        "anchor",
        "patch",
        "checkpoint",
    ]
    assert "layer.weight  BF16[64,256]" in cli("inspect", patch).stdout
    assert [
        cli_json("verify", *paths)["digest_proved"]
        for paths in ([patch], [anchor], [steps[0][1], patch])
    ] == [False, True, True]


def test_each_kind_of_error_has_its_code_and_leaves_nothing(steps, tmp_path):
    (old, old_folder), (new, new_folder), _ = steps
    patch, out = tmp_path / "patch.wp", tmp_path / "out"
    cli("diff", old, new, "-o", patch)
    good = patch.read_bytes()
    (tmp_path / "cut.wp").write_bytes(good[:-9])
    (tmp_path / "flipped.wp").write_bytes(good[:20] + bytes([good[20] ^ 1]) + good[21:])
    (tmp_path / "pointer").write_text("version https://git-lfs.github.com/spec/v1\n")
    before = contents(tmp_path), sorted(tmp_path.iterdir())
    for code, kind, arguments in [
        (2, "InvalidArgument", ["diff", old, new]),
        (2, "InvalidArgument", ["diff", old, new, "-o", out, "--codec", "zip"]),
        (2, "InvalidArgument", ["diff", old, new, "-o", old]),
        (2, "InvalidArgument", ["diff", old_folder, new, "-o", old_folder / "config.json"]),
        (2, "InvalidArgument", ["apply", old, patch, "-o", patch]),
        (2, "InvalidArgument", ["apply", old_folder, patch, "-o", new_folder]),
        (2, "InvalidArgument", ["digest", old, "--threads", "-1"]),
        (3, "NotFound", ["digest", tmp_path / "absent"]),
        (3, "NotFound", ["sync", tmp_path / "absent", out]),
        (4, "BaseMismatch", ["apply", new, patch, "-o", out]),
        (4, "BaseMismatch", ["apply", new_folder, patch, "-o", out]),
        (5, "SchemaMismatch", ["apply", next(old_folder.glob("*.safetensors")), patch, "-o", out]),
        (6, "CorruptData", ["apply", old, tmp_path / "cut.wp", "-o", out]),
        (6, "CorruptData", ["apply", old_folder, tmp_path / "flipped.wp", "-o", out]),
        (6, "CorruptData", ["verify", tmp_path / "flipped.wp"]),
        (7, "UnsupportedFormat", ["digest", tmp_path / "pointer"]),
    ]:
        result = cli(*arguments, code=code)
        assert (result.stdout, result.stderr.split(":")[0]) == ("", kind)
    assert (
        json.loads(cli("apply", new, patch, "-o", out, "--json", code=4).stderr)["error"]
        == "BaseMismatch"
    )

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))

    for base in (old, old_folder):
        assert (
            "IoError"
            in cli("apply", base, patch, "-o", out, code=8, preexec_fn=limit_file_size).stderr
        )
    assert (contents(tmp_path), sorted(tmp_path.iterdir())) == before


def test_the_index_decides_and_stays_inside_its_folder(steps):
    file, folder = steps[0]
    index = folder / "model.safetensors.index.json"
    text = index.read_text()
    shutil.copy(steps[1][0], folder / "consolidated.safetensors")
    index.write_bytes(b"\xef\xbb\xbf" + text.replace(", ", ",\r\n").encode())
    assert wp.digest(folder) == wp.digest(file)
    for bad, message in [
        (text.replace("model-00002", "../model-00002"), "within its folder"),
        (text.replace('"norm"', '"embed"'), "twice"),
        (text.replace('"norm"', '"other"'), "does not hold it"),
        (text[:-5], "not valid JSON"),
        ("{}", "weight_map"),
    ]:
        index.write_text(bad)
        assert message in cli("digest", folder, code=6).stderr


def test_progress_shows_only_on_a_terminal(tmp_path):
    size = 1 << 30
    header = json.dumps({"w": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}).encode()
    path = tmp_path / "sparse.safetensors"
    path.write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate(path, 8 + len(header) + size)
    terminal, its_end = pty.openpty()
    shown = subprocess.run([CLI, "digest", path], stdout=subprocess.PIPE, stderr=its_end, text=True)
    os.close(its_end)
    assert b"hashing [" in os.read(terminal, 4096)
    plain = cli("digest", path)
    assert (plain.stdout, plain.stderr) == (shown.stdout, "")


def test_output_bytes_do_not_depend_on_the_cpu(steps, tmp_path):
    refusal = cli("digest", steps[0][0], code=2, env={"WEIGHTPULSE_SIMD": "none"}).stderr
    targets = refusal.strip().partition("this CPU runs ")[2].split(", ")
    for target in targets:
        cli(
            "diff",
            steps[0][0],
            steps[2][0],
            "-o",
            tmp_path / target,
            env={"WEIGHTPULSE_SIMD": target},
        )
    assert {(tmp_path / target).read_bytes() for target in targets} == {
        (tmp_path / "reference").read_bytes()
    }
