"""A real S3 server."""

import contextlib
import http.client
import json
from urllib.parse import urlsplit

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


@contextlib.contextmanager
def running_seaweedfs(folder, bind="127.0.0.1"):
    """Yields the endpoint of a server with authentication on, and a bucket named "runs"."""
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
        f"-ip.bind={bind}",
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
