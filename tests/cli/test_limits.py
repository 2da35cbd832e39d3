"""Input past a stated limit is refused quickly, under caps on memory and processor time."""

import hashlib
import resource
import socket
import struct

import numpy as np
import pytest
import zstandard

import weightpulse as wp
from golden.reader import crc64
from support.programs import cli

MEBIBYTE = 1 << 20


def refusal(*arguments, code):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (768 * MEBIBYTE,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (10, 10))

    return cli(*arguments, "--threads=1", code=code, preexec_fn=cap).stderr


def varint(value):
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def patch_with(layout, claimed=None):
    frame = zstandard.compress(layout, 9)
    index = (
        b"\0\1" + bytes(65) + varint(claimed or len(layout)) + varint(len(frame)) + frame + bytes(8)
    )
    index += struct.pack("<Q", len(index))
    return b"WPULSE\1\0" + index + struct.pack("<Q", crc64(index))


def many_tensors():
    """Ties cost no bytes of index, so this is the cheapest way to list tensors."""
    entry = b"\x07%07d\x02U8\0"
    pairs = (entry % number + varint(number) for number in range(1, 2_000_001))
    return entry % 0 + b"\0\0" + b"".join(pairs)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: patch_with(b"", claimed=2**40), "the limit is 268435456"),
        (
            lambda: patch_with(b"\1a\2U8" + varint(200 * MEBIBYTE) + bytes(200 * MEBIBYTE)),
            "limit of 64 dimensions",
        ),
        (lambda: patch_with(b"\1a\2U8\1" + varint(2**44 + 1) + b"\0\0"), "limit of 16 TiB"),
        (lambda: patch_with(many_tensors()), "limit of 2000000 tensors"),
    ],
)
def test_a_patch(make, words, tmp_path):
    (tmp_path / "patch").write_bytes(make())
    assert words in refusal("inspect", tmp_path / "patch", code=6)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: b" " * 100_000_001, "the limit is 100000000"),
        (lambda: b'{"a":{"x":' + b"[" * 90_000_000, "the limit is 128 levels"),
        (lambda: b'{"a":{"shape":[' + b"1," * 45_000_000, "limit of 64 dimensions"),
        (lambda: b"{" + b'"a":{},' * 14_000_000, "needs a dtype"),
    ],
)
def test_a_safetensors_header(make, words, tmp_path):
    header = make()
    (tmp_path / "file").write_bytes(struct.pack("<Q", len(header)) + header)
    assert words in refusal("digest", tmp_path / "file", code=6)
    (tmp_path / "file").unlink()


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: b"[" * 10_000_000, "the limit is 128 levels"),
        (lambda: b'{"metadata":[' + b"{}," * 20_000_000 + b"{}]}", 'no "weight_map"'),
    ],
)
def test_an_index_of_shards(make, words, tmp_path):
    (tmp_path / "model.safetensors.index.json").write_bytes(make())
    assert words in refusal("digest", tmp_path, code=6)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"[" * 4_000_000, "nested too deeply"),
        (b"[" + b"{}," * 1_000_000 + b"{}]", "malformed"),
        (b" " * 5_000_000, "cut short"),
    ],
    ids=["deep", "wide", "long"],
)
def test_a_record(body, words, tmp_path):
    lines = b"weightpulse-record 1 clear\n" + body + b"\nunsigned\n"
    (tmp_path / "head").write_bytes(lines + hashlib.sha256(lines).hexdigest().encode() + b"\n")
    assert words in refusal("sync", tmp_path, tmp_path / "worker", code=6)


def test_what_could_not_be_read_back_is_not_written(tmp_path):
    with pytest.raises(wp.InvalidArgument, match="limit of 128 MiB"):
        wp.anchor({"n" * (128 * MEBIBYTE + 1): np.zeros(1)})


def test_a_full_server_refuses_at_once_and_then_recovers(tmp_path):
    wp.Publisher(tmp_path).publish({"w": np.zeros(1)}, 0)
    with wp.Server(tmp_path, connections=2) as server:
        address = ("127.0.0.1", int(server.url.rpartition(":")[2]))
        connections = [socket.create_connection(address, timeout=30) for _ in range(3)]
        statuses = []
        for connection in connections:
            connection.sendall(b"GET /head HTTP/1.1\r\nHost: test\r\n\r\n")
            statuses.append(connection.recv(4096).split()[1])
        assert statuses == [b"200", b"200", b"503"]
        for connection in connections:
            connection.close()
        assert len(wp.inspect(server.url).versions) == 1
