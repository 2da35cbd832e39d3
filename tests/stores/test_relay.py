"""A relay whose upstream is unavailable or has gone back, or that is nearly full."""

import contextlib
import http.client
import shutil
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import weightpulse as wp
from support.programs import cli, wait_for
from support.streams import MEBIBYTE, Remote, Run, ask, metric, serving


def connect(url):
    return socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2])), timeout=30)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["dead", "frozen"])
def test_new_and_lagging_workers_are_served_while_the_upstream_is_away(how, tmp_path, caplog):
    run = Run(tmp_path / "stream").publish()
    with (
        serving(tmp_path / "stream") as (origin, upstream),
        wp.Server(upstream, connections=64) as relay,
    ):
        behind = run.blank()
        lagging, live = wp.Subscriber(relay.url, behind), wp.Subscriber(relay.url, run.blank())
        lagging.sync()
        live.sync()
        for step in range(1, 7):
            run.publish()
            if step == 3:
                # The relay hears of this anchor, but nobody makes it download it.
                wp.merge(tmp_path / "stream", anchor=True)
                time.sleep(1.1)
            live.fetch(timeout=60).commit()
        wait_for(lambda: ask(relay.url, "/versions/000000000007")[0] == 200)
        assert metric(relay.url, "upstream_up") == 1

        origin.send_signal(how)
        wait_for(lambda: ask(relay.url, "/health")[0] == 503, 20)
        assert metric(relay.url, "upstream_up") == 0
        assert run.join(relay.url).patches == 6
        assert lagging.sync().patches == 6
        assert wp.digest(behind) == run.digests[-1]
        assert caplog.text.count("is not answering") == 1

        if how == signal.SIGSTOP:
            origin.send_signal(signal.SIGCONT)
            wait_for(lambda: ask(relay.url, "/health")[0] == 200, 20)
            wait_for(lambda: caplog.text.count("is answering again") == 1)


def test_a_worker_waits_for_what_the_relay_lacks(tmp_path, caplog):
    run, far = Run(tmp_path).publish(), Remote(tmp_path)
    with wp.Server(far, connections=16) as relay:
        subscriber = wp.Subscriber(wp.open_store(relay.url, timeout=1), held := run.blank())
        cut_off(far, relay)
        assert [subscriber.fetch(timeout=0.1) for _ in range(3)] == [None] * 3
        with pytest.raises(wp.StoreError, match="upstream is unavailable"):
            subscriber.sync()
        assert caplog.text.count("the relay lacks it") == 1
        far.before = lambda *_: None
        subscriber.fetch(timeout=60).commit()
    assert wp.digest(held) == run.digests[-1]


def cut_off(far, relay):
    def fail(*_):
        raise OSError("no route")

    far.before = fail
    wait_for(lambda: ask(relay.url, "/health")[0] == 503)


def test_a_relay_that_is_cut_off_answers_for_no_tag(tmp_path):
    stream = tmp_path / "stream"
    Run(stream).publish(2)
    for name in ("moved", "deleted"):
        wp.tag(stream, name, step=0)
    with (
        wp.Server(far := Remote(stream), connections=16) as region,
        wp.Server(region.url, connections=16) as site,
    ):
        for name in ("moved", "deleted"):
            wp.sync(site.url, tmp_path / "before", tag=name)
        assert ask(site.url, "/tags/new")[0] == 404
        cut_off(far, region)
        wp.tag(stream, "moved", force=True)
        wp.untag(stream, "deleted")
        wp.tag(stream, "new")
        for name in ("moved", "deleted", "new"):
            with pytest.raises(wp.StoreError, match="upstream is unavailable"):
                wp.sync(wp.open_store(site.url, timeout=0.2), tmp_path / "after", tag=name)


@pytest.mark.parametrize("is_encrypted", [False, True])
@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("event", ["rollback", "another run"])
def test_a_relay_gives_what_its_store_now_holds(event, restarts, is_encrypted, tmp_path):
    stream, backup = tmp_path / "stream", tmp_path / "backup"
    wp.keygen(tmp_path / "run")
    keys = {"secret": tmp_path / "run.secret"} if is_encrypted else {}
    options = {"cache_folder": tmp_path / "cache", "keep_cache": True, "connections": 16}
    run, far = Run(stream, **keys).publish(3), Remote(stream)
    shutil.copytree(stream, backup)
    run.publish(3)
    with contextlib.ExitStack() as stack:
        relay = stack.enter_context(wp.Server(far, **options))
        run.join(relay.url, **keys)
        if restarts:
            relay.close()
        shutil.rmtree(stream)
        if event == "rollback":
            backup.rename(stream)
        run.publisher = wp.Publisher(stream, **keys)
        run.publish(4)
        if restarts:
            relay = stack.enter_context(wp.Server(far, **options))
        wait_for(lambda: ask(relay.url, "/head")[1] == (stream / "head").read_bytes())
        for record in (stream / "versions").iterdir():
            assert ask(relay.url, f"/versions/{record.name}") == (200, record.read_bytes())
        run.join(relay.url, **keys)


def test_a_relay_asks_for_a_record_once_while_the_stream_goes_on(tmp_path):
    run, far = Run(tmp_path).publish(), Remote(tmp_path)
    with wp.Server(far, connections=16) as relay:
        for _ in range(3):
            wait_for(lambda: ask(relay.url, "/head")[1] == (tmp_path / "head").read_bytes())
            assert ask(relay.url, "/versions/000000000001")[0] == 200
            run.publish()
    assert far.asked.count("versions/000000000001") == 1


@pytest.mark.parametrize("varied", ["tag", "range"])
def test_what_clients_ask_for_does_not_grow_a_relay(varied, tmp_path):
    Run(tmp_path).publish()
    with wp.Server(tmp_path, connections=16) as origin, serving(origin.url) as (process, url):
        connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=30)

        def resident_after(numbers):
            for number in numbers:
                start = number * 4 * MEBIBYTE if varied == "range" else 0
                path = "/catalog" if varied == "range" else f"/tags/t{number:063}"
                connection.request("GET", path, headers={"Range": f"bytes={start}-{start}"})
                response = connection.getresponse()
                assert (response.status, response.read()) == (404, b"not found\n")
            return int(Path(f"/proc/{process.pid}/statm").read_text().split()[1]) * 4096

        before = resident_after(range(2000))
        # An entry would take about 200 bytes.
        assert resident_after(range(2000, 8000)) - before < 6000 * 100


def test_not_found_is_shared_but_does_not_last(tmp_path):
    run, far = Run(tmp_path).publish(), Remote(tmp_path)
    far.before = lambda *_: time.sleep(0.2)
    with wp.Server(far, connections=64) as relay, ThreadPoolExecutor(40) as pool:
        for key in ("catalog", "versions/000000000002"):
            answers = pool.map(lambda _, key=key: ask(relay.url, f"/{key}")[0], range(40))
            assert set(answers) == {404}
            assert far.asked.count(key) <= 10
        run.publish()
        wait_for(lambda: ask(relay.url, "/versions/000000000002")[0] == 200)


def test_a_nearly_full_server_brings_everybody_up_to_date(tmp_path):
    run, helds = Run(tmp_path).publish(), []

    def catch_up(subscriber):
        wait_for(lambda: subscriber.fetch(timeout=20)).commit()

    with wp.Server(tmp_path, connections=42) as server, ThreadPoolExecutor(40) as pool:
        helds = [run.blank() for _ in range(40)]
        subscribers = [wp.Subscriber(server.url, held) for held in helds]
        list(pool.map(catch_up, subscribers))
        run.publish(8)
        list(pool.map(catch_up, subscribers))
        # Each makes over a dozen requests. Being refused for most would be a stall.
        assert metric(server.url, "refused_total") < 3 * len(helds)
    assert {wp.digest(held) for held in helds} == {run.digests[-1]}


def test_being_full_is_not_being_unhealthy(tmp_path):
    Run(tmp_path / "stream").publish()
    with wp.Server(tmp_path / "empty", connections=1) as server, connect(server.url) as poll:
        poll.sendall(b"GET /head HTTP/1.1\r\nHost: test\r\nPrefer: wait=60\r\n\r\n")
        wait_for(lambda: metric(server.url, "waiting_subscribers") == 1)
        assert ask(server.url, "/head")[0] == 503
        assert ask(server.url, "/health")[0] == 200


@pytest.mark.parametrize("is_relay", [False, True])
def test_a_stalled_reader_costs_kilobytes(is_relay, tmp_path):
    Run(tmp_path, size=24 * MEBIBYTE).publish()
    anchor = max((tmp_path / "objects").iterdir(), key=lambda path: path.stat().st_size)
    with contextlib.ExitStack() as stack:
        origin = stack.enter_context(wp.Server(tmp_path, connections=16))
        process, url = stack.enter_context(serving(origin.url if is_relay else tmp_path))

        def resident():
            return int(Path(f"/proc/{process.pid}/statm").read_text().split()[1]) * 4096

        assert ask(url, f"/objects/{anchor.name}") == (200, anchor.read_bytes())
        before = resident()
        for number in range(40):
            reader = stack.enter_context(connect(url))
            asked = f"Range: bytes=1-{8 * MEBIBYTE}\r\n" * (number % 2)
            reader.sendall(f"GET /objects/{anchor.name} HTTP/1.1\r\n{asked}\r\n".encode())
            assert reader.recv(12) in (b"HTTP/1.1 200", b"HTTP/1.1 206")
        assert resident() - before < 40 * 256 * 1024


def test_a_killed_relay_leaves_nothing_unless_asked(tmp_path):
    run, cache = Run(tmp_path / "stream", size=9 * MEBIBYTE).publish(3), tmp_path / "cache"
    options = ["--port=0", "--cache-folder", cache]
    with wp.Server(tmp_path / "stream", connections=16) as origin:
        with serving(origin.url, *options) as (relay, url):
            run.join(url)
            relay.kill()
        assert list(cache.iterdir()) == []

        assert "--cache-folder" in cli("serve", origin.url, "--keep-cache", code=2).stderr
        options.append("--keep-cache")
        with serving(origin.url, *options) as (relay, url):
            run.join(url)
            assert "another relay" in cli("serve", origin.url, *options, code=10).stderr
            relay.kill()
        with serving(origin.url, *options) as (_, url):
            run.join(url)
            assert metric(url, "upstream_reads_total") == 0
    with serving(origin.url, *options) as (_, url):
        run.join(url)


def test_a_kept_cache_that_is_damaged_gives_no_wrong_weights(tmp_path):
    run, far = Run(tmp_path / "stream").publish(3), Remote(tmp_path / "stream")
    options = {"cache_folder": tmp_path / "cache", "keep_cache": True, "connections": 16}
    with wp.Server(far, **options) as relay:
        run.join(relay.url)
    (file,) = (tmp_path / "cache").iterdir()
    with file.open("r+b") as cache:
        for slot in range(0, file.stat().st_size, 4 * MEBIBYTE + 4096):
            cache.seek(slot + 300)
            cache.write(b"damage")
        cache.truncate(file.stat().st_size - 5)
    with wp.Server(far, **options) as relay:
        run.join(relay.url)
