import json
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

import weightpulse as wp
from support.programs import CLI, cli, running, wait_for
from support.streams import ask, metric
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
