"""What real hosts do differently, played by mocks on loopback."""

import os
import subprocess
import sys
from datetime import datetime, timedelta, timezone
from urllib.parse import parse_qs, urlsplit

import botocore.session
import pytest
import safetensors.numpy
from botocore.credentials import RefreshableCredentials

import weightpulse as wp
from support.mock_server import mock_server
from support.programs import ROOT, cli, wait_for
from support.streams import Run, answer_from

URL = "s3://bucket/run"
MOUNT = {"LD_PRELOAD": str(ROOT / "build/release/tests/libweightpulse_bucket_mount.so")}


class Bucket:
    def __init__(self):
        self.objects, self.requests = {}, []
        self.has_conditions, self.missing = True, (404, b"<Error><Code>NoSuchKey</Code></Error>")

    def answer(self, request):
        self.requests.append((request.command, request.path, request.headers))
        url = urlsplit(request.path)
        key = url.path.removeprefix("/bucket").lstrip("/")
        if prefix := parse_qs(url.query).get("prefix"):
            keys = [
                f"<Contents><Key>{k}</Key></Contents>"
                for k in list(self.objects)
                if k.startswith(prefix[0])
            ]
            return request.reply(
                200, f"<ListBucketResult>{''.join(keys)}</ListBucketResult>".encode()
            )
        if request.command == "GET":
            if (data := self.objects.get(key)) is None:
                return request.reply(*self.missing)
            return request.reply_range(data, *request.asked_range(len(data)))
        if "If-None-Match" in request.headers and (key in self.objects or not self.has_conditions):
            return request.reply(412 if self.has_conditions else 501)
        self.objects.pop(key, None)
        if request.command == "PUT":
            self.objects[key] = request.body
        return request.reply(200)


@pytest.fixture
def bucket(monkeypatch):
    bucket = Bucket()
    with mock_server(bucket.answer) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        yield bucket


@pytest.mark.parametrize("is_relayed", [False, True])
def test_a_host_that_answers_403_for_a_missing_key(is_relayed, tmp_path, caplog):
    stream = tmp_path / "stream"
    run = Run(stream)
    with (
        mock_server(lambda request: answer_from(stream, request, missing=403)) as host,
        wp.Server(host, connections=16) as relay,
    ):
        url = relay.url if is_relayed else host
        subscriber = wp.Subscriber(url, run.blank())
        assert subscriber.fetch() is None
        wait_for(lambda: "403" in caplog.text)
        with pytest.raises(wp.StoreError, match="403"):
            wp.sync(host, tmp_path / "out")
        run.publish(4)
        wait_for(subscriber.fetch).commit()
        wait_for(lambda: subscriber.sync().version.step == 3)
        run.join(url)
        if not is_relayed:
            (stream / "head").unlink()
            with pytest.raises(wp.StoreError, match="403"):
                subscriber.fetch(timeout=0.1)


def test_a_worker_needs_no_right_to_list(bucket):
    run = Run(URL, background=False).publish(4)
    bucket.missing = 403, b"<Error><Code>AccessDenied</Code></Error>"
    run.join(URL)
    bucket.missing = 403, b"<Error><Code>SignatureDoesNotMatch</Code></Error>"
    with pytest.raises(wp.StoreError, match="SignatureDoesNotMatch"):
        run.join(URL)


def test_only_what_changes_is_marked_for_caches(bucket):
    Run(URL, background=False).publish(2)
    wp.merge(URL, anchor=True)
    wp.tag(URL, "created")
    wp.tag(URL, "put", force=True)
    marked = {
        path.removeprefix("/bucket/run/")
        for verb, path, headers in bucket.requests
        if verb == "PUT" and headers["Cache-Control"] == "no-cache"
    }
    assert marked == {"head", "catalog", "tag-list", "tags/created", "tags/put"}


def test_a_store_without_conditional_writes_takes_a_single_writer(bucket):
    bucket.has_conditions = False
    with pytest.raises(wp.StoreError, match=r"501.*single_writer"):
        wp.Publisher(URL)
    bucket.requests.clear()
    run = Run(URL, background=False, single_writer=True).publish(25)
    assert wp.merge(URL)
    assert wp.prune(URL, wp.Retention(versions=1, anchors=1, grace=0)).removed
    run.join(URL)
    assert not any("If-None-Match" in headers for _, _, headers in bucket.requests)


def test_a_mount_without_hard_links_takes_a_single_writer(tmp_path):
    run, file, stream = Run("memory://unused"), tmp_path / "file", tmp_path / "stream"
    mount = {"env": {**os.environ, **MOUNT}}
    safetensors.numpy.save_file(run.weights, file)
    assert "hard links" in cli("doctor", stream, code=9, **mount).stdout
    assert "hard links" in cli("publish", file, stream, "--step=0", code=8, **mount).stderr
    for step in range(2):
        cli("publish", file, stream, f"--step={step}", "--single-writer", **mount)
    cli("merge", stream, "--anchor", **mount)
    cli("prune", stream, "--keep-versions=1", "--keep-anchors=1", **mount)
    cli("sync", stream, tmp_path / "out", **mount)
    assert wp.digest(tmp_path / "out") == wp.digest(file)


def test_a_network_file_system_is_polled_seldom(tmp_path):
    Run(tmp_path).publish()
    program = """
import sys, numpy as np, weightpulse as wp
subscriber = wp.Subscriber(sys.argv[1], {"w": np.zeros(50_000, np.uint8)})
subscriber.sync()
def reads():
    return int(open("/proc/self/io").read().split()[5])
before = reads()
subscriber.fetch(timeout=1)
print(reads() - before)
"""
    command = [sys.executable, "-c", program, tmp_path]
    assert 2 <= int(subprocess.check_output(command, env={**os.environ, **MOUNT})) <= 8


@pytest.mark.parametrize("source", ["profile", "variable"])
def test_a_custom_endpoint_can_have_the_bucket_in_its_host(source, bucket, monkeypatch, tmp_path):
    endpoint = os.environ["AWS_ENDPOINT_URL"].replace("127.0.0.1", "localhost")
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
    if source == "profile":
        (tmp_path / "config").write_text(
            "[default]\ns3 =\n  addressing_style = virtual\nregion = x\n"
        )
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    else:
        monkeypatch.setenv("AWS_S3_ADDRESSING_STYLE", "virtual")
    # libcurl takes any name under localhost for loopback.
    Run(URL, background=False).publish(2).join(URL)
    assert {headers["Host"] for _, _, headers in bucket.requests} == {
        endpoint.replace("http://", "bucket.")
    }
    assert not any(path.startswith("/bucket") for _, path, _ in bucket.requests)
    monkeypatch.setenv("AWS_S3_ADDRESSING_STYLE", "host")
    with pytest.raises(wp.InvalidArgument, match="auto, path or virtual"):
        wp.open_store(URL)


def test_a_botocore_session_gives_credentials_and_refreshes_them(bucket):
    session, issued = botocore.session.Session(), []
    with pytest.raises(wp.StoreError, match="no credentials"):
        wp.open_store(URL, credentials=botocore.session.Session()).get("head")

    def issue():
        issued.append(f"key{len(issued)}")
        expiry = datetime.now(timezone.utc) + timedelta(minutes=1)
        return {
            "access_key": issued[-1],
            "secret_key": "s",
            "token": "t",
            "expiry_time": expiry.isoformat(),
        }

    session._credentials = RefreshableCredentials.create_from_metadata(issue(), issue, "test")
    store = wp.open_store(URL, credentials=session)
    for _ in range(2):
        store.get("head")
        headers = bucket.requests[-1][2]
        assert f"Credential={issued[-1]}/" in headers["Authorization"]
        assert headers["x-amz-security-token"] == "t"
    assert len(issued) == 3
