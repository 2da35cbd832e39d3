import subprocess

import pytest

from support.programs import ROOT, free_ports, is_listening, running, wait_for
from support.s3 import KEYS, running_seaweedfs


@pytest.fixture(scope="session")
def seaweedfs(tmp_path_factory):
    with running_seaweedfs(tmp_path_factory.mktemp("seaweedfs")) as endpoint:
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
