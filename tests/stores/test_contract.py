"""One suite for every store. A read-only store is filled through the store behind it."""

import gc
import random
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.spec import AbstractBufferedFile

import weightpulse as wp
from support.programs import cli
from support.weights import Trainer, bits, blank
from weightpulse.fsspec import FsspecStore

WRITABLE = ["memory", "directory", "s3", "fsspec"]
KEY, OTHER, ABSENT = (f"versions/{number:012}" for number in (1, 2, 3))


@pytest.fixture(params=[*WRITABLE, "nginx http", "nginx https", "serve", "relay"])
def stores(request, tmp_path):
    """The store to write to, and the store to read from."""
    kind = request.param
    if kind.startswith("nginx"):
        root, urls, certificate = request.getfixturevalue("nginx")
        yield (
            wp.open_store(root / "run"),
            wp.open_store(f"{urls[kind.split()[1]]}/run/", ca_file=certificate),
        )
    elif kind in WRITABLE:
        url = (
            request.getfixturevalue("s3_url")
            if kind == "s3"
            else tmp_path
            if kind == "directory"
            else f"memory://{tmp_path}"
        )
        store = FsspecStore(url) if kind == "fsspec" else wp.open_store(url)
        yield store, store
    else:
        with (
            wp.Server(tmp_path / "run") as origin,
            wp.Server(origin.url, cache_folder=tmp_path) as relay,
        ):
            yield (
                wp.open_store(tmp_path / "run"),
                wp.open_store((origin if kind == "serve" else relay).url),
            )


def test_reads_whole_objects_and_ranges(stores):
    writer, reader = stores
    assert reader.get(ABSENT) is None
    assert reader.get(ABSENT, 5, 5) is None
    writer.put(KEY, [b"0123", b"456789"])
    writer.put(OTHER, [])
    for offset, length, expected in [
        (0, None, b"0123456789"),
        (3, 4, b"3456"),
        (8, 100, b"89"),
        (7, None, b"789"),
        (10, 5, b""),
        (2, 0, b""),
    ]:
        assert reader.get(KEY, offset, length) == expected
    assert reader.get(OTHER) == reader.get(OTHER, 0, 9) == b""


def test_holds_large_objects(stores):
    writer, reader = stores
    data = random.Random(0).randbytes(20 << 20)
    writer.put(KEY, [data[:12_000_000], data[12_000_000:]])
    assert reader.get(KEY) == data
    assert reader.get(KEY, (8 << 20) - 3, 5 << 20) == data[(8 << 20) - 3 :][: 5 << 20]
    assert not writer.create(KEY, [data[1:]])
    assert writer.create(OTHER, [data[1:]])
    assert (reader.get(KEY, 0, 50), reader.get(OTHER, 0, 50)) == (data[:50], data[1:51])


def test_put_replaces_create_does_not_and_remove_removes(stores):
    writer, reader = stores
    assert [writer.create(KEY, [body]) for body in (b"first", b"second")] == [True, False]
    assert reader.get(KEY) == b"first"
    writer.put(KEY, [b"third"])
    assert reader.get(KEY) == b"third"
    writer.remove(KEY)
    writer.remove(KEY)
    assert reader.get(KEY) is None


@pytest.mark.parametrize("stores", WRITABLE, indirect=True)
def test_lists_one_folder_and_passes_the_doctor(stores):
    store, _ = stores
    assert list(store.list("versions")) == []
    keys = [f"versions/{number:012}" for number in range(1100)]
    with ThreadPoolExecutor(4) as pool:
        list(
            pool.map(
                lambda key: store.put(key, [b"x"]),
                [*keys, "versions2/a", "versions/deeper/a", "head"],
            )
        )
    assert list(store.list("versions")) == keys
    assert [check for check in wp.doctor(store) if not check.passed] == []
    assert list(store.list("probes")) == []


def test_carries_a_signed_encrypted_stream(stores, tmp_path):
    writer, reader = stores
    wp.keygen(tmp_path / "key")
    trainer = Trainer(rows=30_000)
    held = blank(trainer.weights())
    secret = tmp_path / "key.secret"
    subscriber = wp.Subscriber(reader, held, trust=tmp_path / "key.pub", secret=secret)
    with wp.Publisher(writer, sign_key=tmp_path / "key.key", secret=secret) as publisher:
        for step in range(3):
            publisher.publish(trainer.step(), step=step)
            subscriber.fetch(timeout=60).commit()
            assert bits(held) == bits(trainer.weights())


def test_the_real_s3_server_checks_signatures(s3_url, monkeypatch):
    assert "ok      create-only" in cli("doctor", s3_url).stdout
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "a-wrong-secret")
    result = cli("doctor", s3_url, code=9)
    assert "403 SignatureDoesNotMatch" in result.stdout
    assert "a-wrong-secret" not in result.stdout + result.stderr


def test_https_refuses_an_unknown_certificate_and_http_refuses_writes(nginx):
    _, urls, _ = nginx
    with pytest.raises(wp.StoreError, match="certificate"):
        wp.open_store(urls["https"]).get("head")
    with pytest.raises(wp.InvalidArgument, match="read-only"):
        wp.Publisher(urls["http"])


def test_a_python_store_that_raises_gives_a_store_error(tmp_path):
    class Broken(FsspecStore):
        def put(self, key, chunks):
            raise OSError("disk on fire")

    with (
        pytest.raises(wp.StoreError, match="disk on fire"),
        wp.Publisher(Broken(f"memory://{tmp_path}")) as publisher,
    ):
        publisher.publish(Trainer().weights(), step=0)


class CommitsOnClose(AbstractBufferedFile):
    """Stages blocks, and ignores `autocommit`, as Azure's files do."""

    staged = b""

    def _upload_chunk(self, final=False):
        self.staged += self.buffer.getvalue()
        if final:
            self.fs.pipe_file(self.path, self.staged)


@pytest.mark.parametrize("is_staged", [False, True], ids=["in place", "staged"])
def test_an_upload_through_fsspec_that_fails_leaves_no_part(is_staged, tmp_path):
    class Files(MemoryFileSystem):
        protocol = "files"

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("files://"))

        def pipe_file(self, path, value, **options):
            MemoryFileSystem().pipe_file(path, value, **options)

        def open(self, path, mode, **options):
            if is_staged:
                return CommitsOnClose(self, path, mode)
            return super().open(path, mode)

    def failing():
        yield from (b"one", b"two")
        raise OSError("the disk is gone")

    fsspec.register_implementation("files", Files, clobber=True)
    store = FsspecStore(f"files://{tmp_path}")
    store.put(OTHER, [b"one", b"two", b"three"])
    assert store.get(OTHER) == b"onetwothree"
    for key in (KEY, OTHER):
        with pytest.raises(OSError, match="disk is gone"):
            store.put(key, failing())
    gc.collect()
    assert store.get(KEY) is None
    assert store.get(OTHER) == (b"onetwothree" if is_staged else None)
