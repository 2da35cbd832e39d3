"""GGUF files as checkpoints, beside the `gguf` package."""

import contextlib
import os
import random
import shutil
import struct
import sys
import warnings

import gguf
import pytest

import weightpulse as wp
from support import ggufs
from support.programs import CLI, ROOT, cli, cli_json, cut_short, isolated, running, wait_for

EVERY_KIND = list(gguf.GGMLQuantizationType)
VARIANTS = {
    "every type": {"kinds": EVERY_KIND},
    "split": {"kinds": EVERY_KIND, "split_max_tensors": 12},
    "split after the keys": {"split_max_tensors": 1, "small_first_shard": True},
    "aligned to pages": {"alignment": 4096},
    "big-endian": {"endianess": gguf.GGUFEndian.BIG},
    "several cells": {"rows": 50_000, "words": 150_000},
}


def versions(tmp_path, count=2, names=(None,) * 3, **options):
    paths = []
    for step in range(count):
        (tmp_path / str(step)).mkdir()
        path = tmp_path / str(step) / "my model é.gguf"
        paths.append(ggufs.write(path, step, name=names[step], **options))
    return paths


def inodes(folder):
    return {path.name: path.stat().st_ino for path in folder.glob("*.gguf")}


@pytest.mark.parametrize("codec", ["relative", "absolute"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_it_comes_back_byte_for_byte(variant, codec, tmp_path):
    old, new, later = versions(tmp_path, 3, (None, None, "a name " * 9), **VARIANTS[variant])
    patch, anchor, stream = tmp_path / "patch", tmp_path / "anchor", tmp_path / "stream"
    cli("diff", old, later, "-o", patch, f"--codec={codec}")
    cli("anchor", old, "-o", anchor)
    for base in (old, anchor):
        out = tmp_path / f"from {base.name}" / old.name
        out.parent.mkdir()
        assert cli_json("apply", base, patch, "-o", out)["digest"] == wp.digest(later)
        assert ggufs.files(out.parent) == ggufs.files(later.parent)

    for step, path in enumerate([old, new, later]):
        cli("publish", path, stream, "--step", step, f"--codec={codec}")
        for flags in ([], ["--in-place"]):
            held = tmp_path / f"worker{len(flags)}" / old.name
            before = inodes(held.parent)
            if flags and step == 2:
                assert (
                    "header of another length" in cli("sync", stream, held, *flags, code=10).stderr
                )
                assert ggufs.files(held.parent) == ggufs.files(new.parent)
            synced = cli_json("sync", stream, held, *flags * (step != 2))
            assert synced["from_anchor"] == (step == 0)
            assert ggufs.files(held.parent) == ggufs.files(path.parent)
            assert (inodes(held.parent) == before) == (step == 1 and bool(flags))


def test_padding_that_is_not_zeros_and_a_file_with_no_tensors(tmp_path):
    old, new = versions(tmp_path, rows=1)
    reader = gguf.GGUFReader(new)
    altered = bytearray(new.read_bytes())
    for at in (reader.data_offset - 1, reader.tensors[1].data_offset - 1, -1):
        assert altered[at] == 0
        altered[at] = 7
    new.write_bytes(altered)
    bare = tmp_path / "vocabulary.gguf"
    bare.write_bytes(b"GGUF" + struct.pack("<IQQQ1sIB", 2, 0, 1, 1, b"k", 0, 5))
    for before, after in [(old, new), (bare, bare)]:
        cli("diff", before, after, "-o", tmp_path / "patch")
        cli("apply", before, tmp_path / "patch", "-o", tmp_path / "out.gguf")
        assert (tmp_path / "out.gguf").read_bytes() == after.read_bytes()


def test_a_longer_name_does_not_send_the_vocabulary_again(tmp_path):
    old, new = versions(tmp_path, names=("Checkpoint 99", "Checkpoint 100"), words=50_000)
    assert cli_json("diff", old, new, "-o", tmp_path / "patch")["bytes"] < 1000


def test_inspect_and_profile_know_the_tensors(tmp_path):
    old, new = versions(tmp_path, kinds=EVERY_KIND)
    listed = {each["name"]: each for each in cli_json("inspect", old)["tensors"]}
    for tensor in gguf.GGUFReader(old).tensors:
        own = listed.pop(tensor.name)
        assert own.get("stored_type", own["dtype"]) == tensor.tensor_type.name
        assert own["bytes"] == tensor.n_bytes
    assert sorted(listed) == ["weightpulse.gguf.1.header", "weightpulse.gguf.1.padding"]
    assert "U8[64,102] of Q8_0" in cli("inspect", old).stdout
    size = cli_json("diff", old, new, "-o", tmp_path / "patch")["bytes"]
    assert cli_json("profile", old, new)["steps"][-1]["relative_bytes"] == size


def test_a_type_that_is_newer_than_the_gguf_package(tmp_path):
    header = b"GGUF" + struct.pack("<IQQQ1sIQQIQ", 3, 1, 0, 1, b"w", 2, 128, 8, 42, 0)
    (tmp_path / "new.gguf").write_bytes(header.ljust(96, b"\0") + random.Random(0).randbytes(288))
    assert "U8[8,36] of Q2_0" in cli("inspect", tmp_path / "new.gguf").stdout
    wp.publish(tmp_path / "new.gguf", tmp_path / "stream", 0)
    wp.sync(tmp_path / "stream", tmp_path / "out.gguf")
    assert (tmp_path / "out.gguf").read_bytes() == (tmp_path / "new.gguf").read_bytes()


def is_read_by_gguf(path):
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
        return bool(gguf.GGUFReader(path))
    return False


def refusal_of(path):
    try:
        wp.digest(path)
    except (wp.CorruptData, wp.UnsupportedFormat) as error:
        return str(error)
    return ""


def test_damaged_headers_get_the_verdict_of_the_gguf_package(tmp_path):
    """It lets a few files pass that llama.cpp would not load."""
    stricter = ("overlaps", "cut short", "lies beyond", "too large", "no whole blocks")
    path = ggufs.write(tmp_path / "model.gguf", 0, rows=2, words=3, alignment=64)
    sound, header, rng = path.read_bytes(), gguf.GGUFReader(path).data_offset, random.Random(0)
    agreed = [0, 0]
    for at in range(header):
        for value in (sound[at] ^ 1, rng.randrange(256)):
            path.write_bytes(sound[:at] + bytes([value]) + sound[at + 1 :])
            refusal = refusal_of(path)
            # On a count that is too large, the package runs until memory ends.
            if not any(words in refusal for words in stricter):
                assert is_read_by_gguf(path) == (not refusal), (at, value, refusal)
                agreed[bool(refusal)] += 1
    assert min(agreed) > 50


def keys(count, *fields):
    return b"GGUF" + struct.pack("<IQQ", 3, 0, count) + b"".join(fields)


KEY = struct.pack("<Q1s", 1, b"k")


@pytest.mark.parametrize(
    ("content", "size", "code", "words"),
    [
        (b"", None, 6, "empty"),
        (b"GGUF\3", None, 6, "cut short"),
        (b"GGUF" + struct.pack("<IQQ", 1, 0, 0), None, 7, "version 1"),
        (b"GGUF" + struct.pack("<IQQ", 3, 2**63, 0), None, 6, "claims more"),
        (keys(2**63), None, 6, "claims more"),
        (keys(1, KEY, struct.pack("<IIQ", 9, 10, 2**61)), None, 6, "claims more"),
        (keys(1, KEY, struct.pack("<IQ", 8, 2**31)), 2**32, 6, "limit of 100000000"),
        (keys(1, KEY, struct.pack("<IIQ", 9, 8, 2**28)), 2**32, 6, "limit of 100000000"),
        (keys(1, KEY, struct.pack("<I", 9), struct.pack("<IQ", 9, 1) * 999), None, 6, "nested"),
        (keys(2, (KEY + bytes(5)) * 2), None, 6, '"k" appears twice'),
        (b"version https://git-lfs.github.com/spec/v1\n", None, 7, "git lfs pull"),
        (b"<!DOCTYPE html>", None, 7, "not a GGUF file but an HTML"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_header_is_refused_by_its_cause(content, size, code, words, tmp_path):
    (tmp_path / "bad.gguf").write_bytes(content)
    os.truncate(tmp_path / "bad.gguf", size or len(content))
    message = cli("digest", tmp_path / "bad.gguf", code=code).stderr
    assert "bad.gguf" in message
    assert words in message


def test_a_file_cut_anywhere_is_refused(tmp_path):
    path = ggufs.write(tmp_path / "model.gguf", 0, rows=2, words=3)
    last = gguf.GGUFReader(path).tensors[-1]
    for size in reversed(range(4, last.data_offset + last.n_bytes)):
        os.truncate(path, size)
        with pytest.raises(wp.CorruptData, match="cut short"):
            wp.digest(path)


def test_mistakes_are_named_and_write_nothing(steps, tmp_path):
    old, new = versions(tmp_path, split_max_tensors=1)
    second = max(old.parent.iterdir())
    patch, stream, plain, out = (tmp_path / name for name in ("patch", "stream", "plain", "out"))
    out.mkdir()
    cli("diff", old, new, "-o", patch)
    wp.publish(old, stream, 0)
    wp.publish(steps[0][0], plain, 0)
    for arguments, code, words in [
        (["digest", second], 2, "file 2 of 2 of a split model; name the first"),
        (["digest", old.parent], 7, "name that file itself"),
        (["publish", old, out / "stream", "--step=0", "--dtype=bf16"], 2, "cannot be cast"),
        (["diff", old, new, "-o", second], 2, "is the input"),
        (["apply", old, patch, "-o", out / "one.gguf"], 2, "end in -00001-of-00002.gguf"),
        (["apply", new, patch, "-o", out / new.name], 4, "already its result"),
        (["sync", stream, out / "one.gguf"], 2, "end in -00001-of-00002.gguf"),
        (["sync", stream, out / "folder"], 2, "name a file that ends in .gguf"),
        (["sync", plain, out / "model.gguf"], 2, "holds no GGUF model"),
    ]:
        assert words in cli(*arguments, code=code).stderr
        assert not os.listdir(out)
    second.unlink()
    assert second.name in cli("digest", old, code=3).stderr


@pytest.fixture
def following(tmp_path):
    """Three published versions, the stream, and a copy of the first."""
    paths = versions(tmp_path, 3)
    for step, path in enumerate(paths):
        wp.publish(path, tmp_path / "stream", step, anchor=step == 2)
    return paths, tmp_path / "stream", shutil.copy(paths[0], tmp_path / "model.gguf")


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_in_place_neither_writes_through_a_link_nor_replaces_it(link, following, tmp_path):
    paths, stream, held = following
    cached = paths[0].read_bytes()
    held.unlink()
    link(paths[0], held)
    sync = ["sync", stream, held, "--step=1", "--exec-before", f"touch {tmp_path}/drained"]
    assert "restart any server" in cli(*sync, "--in-place", code=10).stderr
    assert (held.samefile(paths[0]), (tmp_path / "drained").exists()) == (True, False)
    cli(*sync)
    assert (paths[0].read_bytes(), held.read_bytes()) == (cached, paths[1].read_bytes())


@pytest.mark.parametrize("split", [0, 1])
@pytest.mark.parametrize("flags", [[], ["--in-place"]])
@pytest.mark.parametrize("mine", ["a fine-tune", "unrelated", "damaged", "a version"])
def test_a_file_that_the_stream_cannot_give_back_is_kept(mine, flags, split, tmp_path):
    paths, stream = versions(tmp_path, 3, split_max_tensors=split), tmp_path / "stream"
    for step in (0, 1):
        wp.publish(paths[step], stream, step, anchor=True)
    folder = shutil.copytree(paths[0 if mine == "a version" else 2].parent, tmp_path / "device")
    held = folder / paths[0].name
    if mine == "unrelated":
        ggufs.write(folder / "my model é.gguf", 0, rows=9, split_max_tensors=split)
    if mine == "damaged":
        os.truncate(held, 999)
    before, numbers = ggufs.files(folder), inodes(folder)
    if flags and mine in ("unrelated", "damaged"):
        cli("sync", stream, held, *flags, code=10)
        assert ggufs.files(folder) == before
        return
    said = cli("sync", stream, held, *flags).stderr
    assert ggufs.files(folder) == ggufs.files(paths[1].parent)
    assert ggufs.files(folder / "replaced-model") == ({} if mine == "a version" else before)
    assert ("replaced-model" in said) == (mine != "a version")
    assert (inodes(folder) == numbers) == bool(flags)


def test_a_follower_resumes_its_server_once_it_has_finished_a_write_offline(tmp_path):
    paths, stream, held = versions(tmp_path, rows=4000), tmp_path / "stream", tmp_path / "m.gguf"
    for step, path in enumerate(paths):
        wp.publish(path, stream, 70 + step)
    log = tmp_path / "log"
    with wp.Server(stream, connections=8) as server:
        wp.sync(server.url, held, step=70)
        cut_short("sync", server.url, held, "--in-place", at=held.stat().st_size // 2)
    assert held.read_bytes()[:4] == b"gguf"
    hooks = [
        f"--exec-before=echo drain >> {log}",
        f"--exec=echo $WEIGHTPULSE_STEP $WEIGHTPULSE_DIGEST >> {log}",
    ]
    with running(CLI, "sync", server.url, held, "--follow", "--in-place", *hooks):
        wait_for(lambda: log.exists() and log.read_text().count("\n") == 2)
    assert log.read_text().split() == ["drain", "71", wp.digest(paths[1])]
    assert held.read_bytes() == paths[1].read_bytes()


@pytest.mark.parametrize("is_remote", [False, True])
@pytest.mark.parametrize("megabytes", [3, 15, 20])
def test_in_place_stays_within_its_memory(megabytes, is_remote, tmp_path):
    stream, held, peak = tmp_path / "stream", tmp_path / "m.gguf", tmp_path / "peak"
    # The hook's shell is a child of sync.
    hook = f"--exec=grep VmHWM /proc/$PPID/status > {peak}"
    for step, path in enumerate(versions(tmp_path, rows=megabytes * 10_000)):
        wp.publish(path, stream, step, anchor=True)
        with wp.Server(stream, connections=8) as server:
            cli("sync", server.url if is_remote else stream, held, "--in-place", hook)
        assert held.read_bytes() == path.read_bytes()
        assert int(peak.read_text().split()[1]) * 1024 < 32e6


def test_an_anchor_and_a_repair_are_written_in_place_too(following):
    paths, stream, held = following
    with held.open("r+b", buffering=0) as mapped:
        for _ in range(2):
            assert wp.sync(stream, held, in_place=True).from_anchor
            assert os.pread(mapped.fileno(), 1 << 20, 0) == paths[2].read_bytes()
            os.pwrite(mapped.fileno(), b"damage", held.stat().st_size - 900)


@pytest.mark.parametrize("flags", [[], ["--in-place"]])
@pytest.mark.parametrize("is_folder", [False, True])
def test_the_hook_before_sees_the_old_version_and_can_refuse(
    is_folder, flags, following, steps, tmp_path
):
    paths, stream, held = following
    if is_folder:
        paths, stream = [folder for _, folder in steps], tmp_path / "folders"
        held = shutil.copytree(paths[0], tmp_path / "model")
        for step in (0, 1):
            wp.publish(paths[step], stream, step)
    sync = ["sync", stream, held, "--step=1", *flags]
    assert "before the write" in cli(*sync, "--exec-before=false", code=8).stderr
    assert wp.digest(held) == wp.digest(paths[0])
    note = f'"{CLI}" digest "$WEIGHTPULSE_DIR" >> "{tmp_path}/seen"'
    cli(*sync, "--exec-before", note, "--exec", note)
    assert (tmp_path / "seen").read_text().split() == list(map(wp.digest, paths[:2]))


def test_in_place_needs_no_room_for_a_second_copy(tmp_path):
    for step, path in enumerate(versions(tmp_path, rows=40_000)):
        wp.publish(path, tmp_path / "stream", step)
    script = """
        mount -t tmpfs -o size=5m disk "$1" && "$0" sync "$2" "$1/m.gguf" --step 0 || exit 1
        "$0" sync "$2" "$1/m.gguf"; test $? = 8 || exit 1
        "$0" sync "$2" "$1/m.gguf" --in-place && cmp "$1/m.gguf" "$3"
    """
    (tmp_path / "disk").mkdir()
    isolated("sh", "-c", script, CLI, tmp_path / "disk", tmp_path / "stream", path)


MAPPING_SERVER = """
import hashlib, http.server, mmap, sys

with open(sys.argv[2], "rb") as file:
    weights = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(hashlib.sha256(weights).hexdigest().encode())
    do_POST = do_GET

http.server.HTTPServer(("127.0.0.1", 8080), Handler).serve_forever()
"""


def test_the_example_restarts_its_server_for_a_version_that_does_not_fit(tmp_path):
    paths = versions(tmp_path, 3, (None, "a name " * 9, "b name " * 9))
    (tmp_path / "llama-server").write_text(f"#!{sys.executable}{MAPPING_SERVER}")
    (tmp_path / "llama-server").chmod(0o755)
    script = """
        cd "$1" && shift || exit 1
        "$0" follow "$PWD/m.gguf" stream >&2 &
        for version in "$@"; do
            weightpulse publish "$version" stream --step 0 >&2
            hash=$(sha256sum < "$version" | cut -c -64)
            until test "$("$0" ask "$PWD/m.gguf" {})" = "$hash"; do sleep 0.1; done
            cat m.gguf.pid
        done
        kill $! && wait $!
    """
    path = f"{tmp_path}:{os.path.dirname(CLI)}:{os.environ['PATH']}:/usr/sbin:/sbin"
    device = ROOT / "examples/edge/device.sh"
    servers = isolated("sh", "-c", script, device, tmp_path, *paths, timeout=120, PATH=path).split()
    assert servers[0] != servers[1] == servers[2]
