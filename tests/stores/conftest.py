import http.client
import json
import subprocess
from urllib.parse import urlsplit

import pytest
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from support.programs import ROOT, free_ports, is_listening, running, wait_for

KEYS = ("test-access-key", "test-secret-key")


def make_bucket(endpoint):
    request = AWSRequest("PUT", f"{endpoint}/runs")
    S3SigV4Auth(Credentials(*KEYS), "s3", "us-east-1").add_auth(request)
    connection = http.client.HTTPConnection(urlsplit(endpoint).netloc, timeout=30)
    connection.request("PUT", "/runs", headers=dict(request.headers))
    return connection.getresponse().status == 200


@pytest.fixture(scope="session")
def seaweedfs(tmp_path_factory):
    """A real S3 server with authentication on, and a bucket named "runs"."""
    folder = tmp_path_factory.mktemp("seaweedfs")
    identity = {
        "name": "test",
        "credentials": [{"accessKey": KEYS[0], "secretKey": KEYS[1]}],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [
        f"{part}.port{kind}"
        for part in ("s3", "master", "volume", "filer")
        for kind in ("", ".grpc")
    ]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    command = [
        ROOT / "build/tools/bin/weed",
        "server",
        f"-dir={folder}",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-s3",
        f"-s3.config={folder}/s3.json",
        "-master.telemetry=false",
        "-master.volumeSizeLimitMB=256",
        "-volume.max=32",
        "-s3.port.iceberg=0",
        *(f"-{name}={port}" for name, port in ports.items()),
    ]
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    with (folder / "log").open("w") as log, running(*command, stdout=log, stderr=log, cwd=folder):
        wait_for(lambda: is_listening(ports["s3.port"]) and make_bucket(endpoint), 120)
        yield endpoint


@pytest.fixture
def s3_url(seaweedfs, monkeypatch, tmp_path):
    monkeypatch.setenv("AWS_ENDPOINT_URL", seaweedfs)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEYS[0])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", KEYS[1])
    return f"s3://runs/{tmp_path.name}/a run=é+1"


@pytest.fixture
def nginx(tmp_path):
    """Real nginx over a folder. Yields that folder, its URLs by scheme, and the certificate."""
    root, certificate, key = tmp_path / "www", tmp_path / "certificate.pem", tmp_path / "key.pem"
    subprocess.run(
        [
            "openssl",
            "req",
            "-x509",
            "-newkey",
            "ed25519",
            "-nodes",
            "-subj",
            "/CN=test",
            "-addext",
            "subjectAltName=IP:127.0.0.1",
            "-keyout",
            key,
            "-out",
            certificate,
        ],
        check=True,
        capture_output=True,
    )
    plain, secure = free_ports(2)
    scratch = "".join(
        f"{kind}_temp_path {tmp_path}/nginx;"
        for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    (tmp_path / "nginx.conf").write_text(f"""
        daemon off; master_process off; pid {tmp_path}/nginx.pid; events {{}}
        http {{ access_log off; {scratch} server {{
            listen 127.0.0.1:{plain}; listen 127.0.0.1:{secure} ssl; root {root};
            ssl_certificate {certificate}; ssl_certificate_key {key};
        }} }}""")
    with running(
        ROOT / "build/tools/bin/nginx", "-c", tmp_path / "nginx.conf", "-e", tmp_path / "nginx.log"
    ):
        wait_for(lambda: is_listening(secure))
        yield (
            root,
            {"http": f"http://127.0.0.1:{plain}", "https": f"https://127.0.0.1:{secure}"},
            certificate,
        )
