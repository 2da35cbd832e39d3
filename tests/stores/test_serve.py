import contextlib
import http.client
import json
import signal
import socket
import ssl
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import weightpulse as wp
from support.programs import CLI, cli, isolated, running, wait_for
from support.streams import MEBIBYTE, Run, ask, metric
from support.weights import Trainer, bits, blank


def test_serves_only_the_stream_and_only_with_the_token(tmp_path):
    stream, token = tmp_path / "stream", tmp_path / "token"
    token.write_text("sesame\r\n")
    weights = Trainer().weights()
    wp.Publisher(stream).publish(weights, step=0)
    (stream / "notes.txt").write_text("private")
    (stream / "versions/000000000009").symlink_to(token)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with running(
        CLI, "serve", stream, "--port", 0, "--token-file", token, "--json", **pipes
    ) as server:
        url = json.loads(server.stdout.readline())["url"]
        assert url.startswith("http://127.0.0.1:")
        wait_for(lambda: ask(url, "/health")[0] == 200)
        assert [
            ask(url, path, Authorization="Bearer wrong")[0] for path in ("/head", "/metrics")
        ] == [401, 401]
        allowed = {"Authorization": "Bearer sesame"}
        assert ask(url, "/head", **allowed) == (200, (stream / "head").read_bytes())
        assert b"notes" not in ask(url, "/", **allowed)[1]
        for path in [
            "/notes.txt",
            "/versions",
            "/../token",
            "/versions/%2e%2e/%2e%2e/token",
            "/versions/000000000009",
        ]:
            assert ask(url, path, **allowed)[0] in (400, 404, 502), path
        assert ask(url, "/head", "DELETE", **allowed)[0] == 405

        assert "token" in cli("sync", url, tmp_path / "out", code=9).stderr
        cli("sync", url, tmp_path / "out", "--token-file", token)
        assert wp.digest(tmp_path / "out") == wp.digest(weights)
        assert "port taken" in cli("serve", stream, "--port", url.rpartition(":")[2], code=8).stderr
        server.send_signal(signal.SIGINT)
        assert server.wait(30) == 0
        assert "sesame" not in server.stderr.read()


BEYOND_LOOPBACK = """
import sys, pytest, weightpulse as wp
from support.programs import cli
from support.streams import ask, serving

stream = sys.argv[1]
for host in ("0.0.0.0", "::", "10.1.2.3", "::ffff:0.0.0.0"):
    assert "--token-file" in cli("serve", stream, "--host", host, code=2).stderr
    with pytest.raises(wp.InvalidArgument, match="with no token"):
        wp.Server(stream, host=host)
for host in ("0", "127.1", "127.0.0.1.example"):
    assert "not an IP address" in cli("serve", stream, "--host", host, code=2).stderr
with pytest.raises(wp.InvalidArgument, match="one or the other"):
    wp.Server(stream, token="word", public=True)
for host in ("localhost", "127.0.0.9"):
    with wp.Server(stream, host=host, connections=4) as server:
        assert ask(server.url, "/head")[0] == 200
with wp.Server(stream, host="0.0.0.0", port=8000, token="word", connections=4):
    assert ask("127.0.0.1:8000", "/head")[0] == 401
with serving(stream, "--host=0.0.0.0", "--port=8001", "--public"):
    print(ask("127.0.0.1:8001", "/head")[0], ask("127.0.0.1:8001", "/workers/w", "PUT")[0])
"""


def test_beyond_loopback_a_server_needs_a_token_or_is_public_and_takes_no_reports(tmp_path):
    Run(tmp_path).publish()
    assert isolated(sys.executable, "-c", BEYOND_LOOPBACK, tmp_path).split() == ["200", "405"]


@pytest.fixture(params=["http", "https"])
def small_server(request, tmp_path):
    """A server for 2 connections. Yields its port, and what makes a socket speak its protocol."""
    options, context = {}, None
    if request.param == "https":
        make = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test"
        make += " -addext subjectAltName=IP:127.0.0.1 -keyout key -out certificate"
        subprocess.run(make.split(), cwd=tmp_path, check=True, capture_output=True)
        options = {"tls_certificate": tmp_path / "certificate", "tls_key": tmp_path / "key"}
        context = ssl.create_default_context(cafile=tmp_path / "certificate")
    with wp.Server(tmp_path / "stream", connections=2, **options) as server:
        yield (
            int(server.url.rpartition(":")[2]),
            lambda raw: context.wrap_socket(raw, server_hostname="127.0.0.1") if context else raw,
        )


def start_get(connection, path):
    connection.sendall(f"GET {path} HTTP/1.1\r\nHost: test\r\n\r\n".encode())
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response


@pytest.mark.parametrize(
    "said",
    [None, b"", b"GET /head HT", b"PUT /workers/w HTTP/1.1\r\nContent-Length: 99\r\n\r\n{"],
    ids=["nothing", "a handshake", "half a request", "half a body"],
)
def test_clients_that_fall_silent_do_not_hold_the_threads(said, small_server):
    port, speak = small_server
    with contextlib.ExitStack() as stack:

        def connect():
            # Half of the minute for which a reader may stall.
            return stack.enter_context(socket.create_connection(("127.0.0.1", port), timeout=30))

        for _ in range(40):
            silent = connect()
            if said is not None:
                stack.enter_context(speak(silent)).sendall(said)
        assert start_get(stack.enter_context(speak(connect())), "/health").status == 200


@pytest.mark.parametrize(
    "start",
    [b"GET /head HTTP/1.1\r\nLong: ", b"PUT /workers/w HTTP/1.1\r\nContent-Length: 9999\r\n\r\n"],
    ids=["head", "body"],
)
def test_a_request_that_trickles_in_is_cut_off(start, small_server):
    port, speak = small_server
    with speak(socket.create_connection(("127.0.0.1", port), timeout=30)) as client:
        client.sendall(start)

        def is_cut_off():
            try:
                client.sendall(b"x")
            except OSError:
                return True
            return False

        assert wait_for(is_cut_off, 30, period=0.2)


def test_a_reader_may_stall_for_longer_than_a_request_may_take(small_server, tmp_path):
    Run(tmp_path / "stream", size=24 * MEBIBYTE).publish()
    anchor = max((tmp_path / "stream/objects").iterdir(), key=lambda path: path.stat().st_size)
    port, speak = small_server
    with speak(socket.create_connection(("127.0.0.1", port), timeout=30)) as client:
        response = start_get(client, f"/objects/{anchor.name}")
        time.sleep(7)
        assert response.read() == anchor.read_bytes()


def test_a_client_without_the_token_keeps_no_place(tmp_path):
    with (
        wp.Server(tmp_path, token="word") as server,
        socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2]))) as client,
    ):
        response = start_get(client, "/head")
        assert (response.status, response.will_close) == (401, True)


def test_200_subscribers_behind_chained_relays_cost_one_download_per_object(tmp_path):
    stream, trainer = tmp_path / "stream", Trainer()
    helds = [blank(trainer.weights()) for _ in range(200)]
    with (
        wp.Publisher(stream) as publisher,
        wp.Server(stream) as origin,
        wp.Server(origin.url, cache_folder=tmp_path) as region,
        wp.Server(region.url, cache_folder=tmp_path) as site,
        ThreadPoolExecutor(len(helds)) as pool,
    ):
        subscribers = [wp.Subscriber(site.url, held) for held in helds]
        for step in range(4):
            waiting = [pool.submit(lambda s: s.fetch(timeout=120).commit(), s) for s in subscribers]
            wait_for(lambda: metric(site.url, "waiting_subscribers") == len(helds))
            publisher.publish(trainer.step(), step=step)
            for future in waiting:
                future.result()
            assert all(bits(held) == bits(trainer.weights()) for held in helds)
        objects = list((stream / "objects").iterdir())
        for relay in (region, site):
            assert metric(relay.url, "upstream_reads_total") == len(objects)
            assert metric(relay.url, "upstream_bytes_total") == sum(
                path.stat().st_size for path in objects
            )
    assert list(tmp_path.iterdir()) == [stream]


def test_a_relay_drops_a_bad_copy_bounds_its_cache_and_outlives_its_upstream(tmp_path):
    stream, trainer = tmp_path / "stream", Trainer()
    held = blank(trainer.weights())
    with wp.Publisher(stream) as publisher, wp.Server(stream) as origin:
        publisher.publish(trainer.weights(), step=0)
        anchor = max((stream / "objects").iterdir(), key=lambda path: path.stat().st_size)
        good = anchor.read_bytes()
        with wp.Server(
            wp.open_store(origin.url, timeout=0.5),
            cache_folder=tmp_path,
            cache_bytes=len(good) + 2000,
        ) as relay:
            subscriber = wp.Subscriber(relay.url, held)
            anchor.write_bytes(good[::-1])
            with pytest.raises(wp.CorruptData):
                subscriber.sync()
            anchor.write_bytes(good)
            for step in range(1, 12):
                publisher.publish(trainer.step(), step=step)
                wait_for(lambda step=step: subscriber.sync().version.step == step)
                assert 0 < metric(relay.url, "cache_bytes") <= len(good) + 2000
            origin.close()
            wait_for(lambda: ask(relay.url, "/health")[0] == 503)
            assert subscriber.sync().version.step == 11
    assert bits(held) == bits(trainer.weights())
