"""The S3 client against a mock that checks signatures with botocore and misbehaves on request."""

import json
import os
import random
import re
from datetime import datetime, timedelta, timezone
from urllib.parse import parse_qsl, urlsplit

import pytest
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.configloader import load_config
from botocore.credentials import Credentials

import weightpulse as wp
from support.mock_server import mock_server
from support.programs import cli, wait_for
from support.weights import Trainer, bits, blank

URL = "s3://bucket/a run=é+1"
LARGE = random.Random(0).randbytes(17 << 20)


def error(code):
    return f"<Error><Code>{code}</Code></Error>".encode()


class MockS3:
    def __init__(self):
        self.objects, self.parts, self.signers, self.aborted = {}, {}, [], 0
        self.secrets = {"key": "secret"}
        self.enforces_conditions = True
        # Each is a pattern for "METHOD path", and what to do in place of one answer.
        self.faults = []

    def answer(self, request):
        if not self.is_signed(request):
            return request.reply(403, error("SignatureDoesNotMatch"))
        for fault in self.faults:
            if re.search(fault[0], f"{request.command} {request.path}"):
                self.faults.remove(fault)
                return fault[1](request)
        return request.reply(*self.act(request))

    def is_signed(self, request):
        found = re.search(
            r"Credential=(.*?)/\d+/(.*?)/.*SignedHeaders=(.*), Signature=(.*)",
            request.headers["Authorization"],
        )
        key, region, names, signature = found.groups()
        headers = {name: request.headers[name] for name in names.split(";")}
        copy = AWSRequest(
            request.command, f"http://{headers['host']}{request.path}", headers, request.body
        )
        copy.context["timestamp"] = headers["x-amz-date"]
        auth = S3SigV4Auth(Credentials(key, self.secrets.get(key, "")), "s3", region)
        self.signers.append((key, region, headers.get("x-amz-security-token")))
        return signature == auth.signature(
            auth.string_to_sign(copy, auth.canonical_request(copy)), copy
        )

    def act(self, request):
        url = urlsplit(request.path)
        query = dict(parse_qsl(url.query, keep_blank_values=True))
        if "list-type" in query:
            return 200, b"<ListBucketResult/>"
        if request.command == "GET":
            data = self.objects.get(url.path)
            start, end = request.asked_range(len(data or b""))
            return (
                (404, error("NoSuchKey"))
                if data is None
                else (206, data[start:end], {"Content-Range": f"bytes {start}-{end - 1}/*"})
            )
        if request.command == "DELETE":
            self.aborted += "uploadId" in query
            self.objects.pop(None if query else url.path, None)
            return (204,)
        if "uploads" in query:
            return (
                200,
                b"<InitiateMultipartUploadResult><UploadId>id/+=</UploadId></InitiateMultipartUploadResult>",
            )
        if "partNumber" in query:
            self.parts[f"not-md5-{query['partNumber']}"] = request.body
            return 200, b"", {"ETag": f'"not-md5-{query["partNumber"]}"'}
        parts = (
            [self.parts[tag] for tag in re.findall(r"not-md5-\d+", request.body.decode())]
            if query
            else [request.body]
        )
        if len(set(map(len, parts[:-1]))) > 1:
            return 400, error("InvalidPart")
        if (
            self.enforces_conditions
            and request.headers["If-None-Match"] == "*"
            and url.path in self.objects
        ):
            return 412, error("PreconditionFailed")
        self.objects[url.path] = b"".join(parts)
        return 200, b"<CompleteMultipartUploadResult/>" if query else b""

    def lose_reply(self, request):
        self.act(request)
        request.drop()


def reply(*answer):
    return lambda request: request.reply(*answer)


@pytest.fixture
def s3(monkeypatch):
    mock = MockS3()
    with mock_server(mock.answer) as endpoint:
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "key")
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "secret")
        yield mock


def test_a_stream_survives_throttling_resets_and_lost_replies(s3):
    s3.faults = [
        ("PUT .*objects", reply(503, error("SlowDown"))),
        ("PUT .*objects", reply(400, error("RequestTimeout"))),
        ("PUT .*versions", reply(409, error("ConditionalRequestConflict"))),
        ("PUT .*versions", s3.lose_reply),
        ("PUT .*head", reply(429)),
        ("GET .*objects", reply(500)),
        ("GET .*objects", lambda request: request.drop()),
    ]
    weights = Trainer().weights()
    with wp.Publisher(URL) as publisher:
        publisher.publish(weights, step=0)
    held = blank(weights)
    wp.Subscriber(URL, held).sync()
    assert (bits(held), s3.faults) == (bits(weights), [])


def test_a_200_without_a_result_does_not_complete_an_upload(s3):
    bodies = [error("InternalError"), b"  \n", b"<CompleteMultipartUploadResult><ETag>"]
    s3.faults = [
        *(("POST .*uploadId", reply(200, body)) for body in bodies),
        ("POST .*uploadId", s3.lose_reply),
    ]
    store = wp.open_store(URL)
    assert store.create("large", [LARGE])
    assert (store.get("large") == LARGE, s3.faults) == (True, [])


def test_a_failed_upload_is_aborted(s3):
    s3.faults = [("partNumber=2", reply(507))] * 1000
    with pytest.raises(wp.StoreError, match="507"):
        wp.open_store(URL, timeout=1).put("large", [LARGE])
    assert (s3.objects, s3.aborted) == ({}, 1)


def test_pages_may_be_empty_but_not_endless(s3):
    def page(keys, token):
        entries = "".join(f"<Contents><Key>run/f/{key}</Key></Contents>" for key in keys)
        more = (
            f"<IsTruncated>true</IsTruncated><NextContinuationToken>{token}</NextContinuationToken>"
        )
        return "list-type", reply(
            200, f"<ListBucketResult>{entries}{more if token else ''}</ListBucketResult>".encode()
        )

    store = wp.open_store("s3://bucket/run")
    s3.faults = [page("b", "1/="), page("", "2"), page("a", None)]
    assert store.list("f") == ["f/a", "f/b"]
    s3.faults = [page("a", "1"), page("a", "1")]
    with pytest.raises(wp.StoreError, match="circle"):
        store.list("f")


def test_a_store_that_ignores_conditions_needs_a_single_writer(s3):
    s3.enforces_conditions = False
    assert "FAILED  create-only" in cli("doctor", URL, code=9).stdout
    with pytest.raises(wp.StoreError, match="single_writer"):
        wp.Publisher(URL)
    with wp.Publisher(URL, single_writer=True) as publisher:
        assert publisher.publish(Trainer().weights(), step=0).sequence == 1


def test_profiles_and_refreshed_credentials(s3, monkeypatch, tmp_path):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    s3.secrets = {name: f"secret-{name}" for name in ("file", "rotated", "brief", "next", "asked")}
    config, credentials, issued = (
        tmp_path / "config",
        tmp_path / "credentials",
        tmp_path / "issued.json",
    )
    monkeypatch.setenv("AWS_CONFIG_FILE", str(config))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(credentials))
    config.write_text(
        "\ufeff[default]\r\nregion = eu-west-3\r\ns3 =\r\n  region = wrong\r\n"
        f"[profile run]\r\ncredential_process = cat {issued}\r\n"
    )

    def signer(store):
        store.get("head")
        return s3.signers[-1]

    store = wp.open_store(URL)
    for name in ("file", "rotated"):
        credentials.write_text(
            f"# keys\n[default]\naws_access_key_id={name}\naws_secret_access_key = secret-{name}\n"
        )
        assert signer(store) == (name, "eu-west-3", None)
        del s3.secrets[name]

    monkeypatch.setenv("AWS_PROFILE", "run")
    store = wp.open_store(URL)
    for name in ("brief", "next"):
        expiry = (datetime.now(timezone(timedelta(hours=2))) + timedelta(seconds=2)).isoformat()
        issued.write_text(
            json.dumps(
                {
                    "AccessKeyId": name,
                    "SecretAccessKey": f"secret-{name}",
                    "SessionToken": "t",
                    "Expiration": expiry,
                }
            )
        )
        wait_for(lambda name=name: signer(store) == (name, "us-east-1", "t"), 20)

    assert (
        signer(wp.open_store(URL, credentials=lambda: ("asked", "secret-asked", None)))[0]
        == "asked"
    )
    monkeypatch.setenv("AWS_PROFILE", "absent")
    with pytest.raises(wp.InvalidArgument, match='profile "absent"'):
        wp.open_store(URL)


PROFILE = (
    "[profile run]\nregion = eu-west-2\naws_access_key_id = key\naws_secret_access_key = secret\n"
)


@pytest.fixture
def config(s3, monkeypatch, tmp_path):
    """The file that alone holds the region and the keys."""
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("AWS_CONFIG_FILE", "~/config")
    monkeypatch.setenv("AWS_PROFILE", "run")
    return tmp_path / "config"


@pytest.mark.parametrize(
    ("plain", "typed"),
    [
        (" = ", "\u00a0=\u00a0"),
        (" = ", "\u3000:\u2009"),
        ("\n", "\u00a0\n"),
        ("\n", "\n\u00a0\u00a0"),
        ("\n", "\r"),
        ("\n", "\r\r\n"),
        (" run", '  "run"'),
        ("region", "REGION"),
    ],
    ids=ascii,
)
def test_a_pasted_profile_is_read_as_botocore_reads_it(plain, typed, config, s3):
    config.write_bytes(PROFILE.replace(plain, typed).encode())
    theirs = load_config(config)["profiles"]["run"]
    wp.open_store(URL).get("head")
    assert s3.signers == [(theirs["aws_access_key_id"], theirs["region"], None)]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (PROFILE.encode("utf-16"), "save it as UTF-8"),
        (PROFILE.replace("= eu", "=\u00a0eu").encode("cp1252"), "line 2 .* not UTF-8"),
        (PROFILE.replace("region", "\u200bregion").encode(), "line 2 .* invisible"),
        (PROFILE.replace("key = secret", "key secret").encode(), "line 4 .* `name = value`"),
        (PROFILE.replace("\naws", "\n  aws").encode(), 'line 3 .* part of "region"'),
        (f"$ cat config\n{PROFILE}".encode(), "line 1 .* before any heading"),
        (PROFILE.replace("-2", "-2 # London").encode(), "region .* one word"),
        (f"{PROFILE}services = absent\n".encode(), r"no section \[services absent"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_profile_that_would_be_misread_is_refused(content, words, config):
    config.write_bytes(content)
    with pytest.raises(wp.InvalidArgument, match=words) as raised:
        wp.open_store(URL)
    assert "key secret" not in str(raised.value)


def test_an_endpoint_in_a_section_for_services(config, s3, monkeypatch):
    url = os.environ["AWS_ENDPOINT_URL"]
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    with mock_server(reply(404)) as other:
        config.write_text(
            f"{PROFILE}endpoint_url = {other}\nservices = own\n"
            f"[services own]\ns3 =\n  endpoint_url = {url}\n"
        )
        wp.open_store(URL).get("head")
    assert s3.signers == [("key", "eu-west-2", None)]
