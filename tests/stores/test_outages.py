"""Timeouts hold, progress is kept, and trouble is logged once. Stores here wait for two minutes."""

import signal
import subprocess
import sys
import threading
import time

import pytest

import weightpulse as wp
from support.mock_server import mock_server
from support.programs import CLI, cli, free_ports, running, wait_for
from support.streams import MEBIBYTE, Remote, Run, answer_from, serving


def make_reader(kind, url, run, tmp_path):
    if kind == "memory":
        return wp.Subscriber(url, run.blank())
    return wp.EngineSubscriber(url, host_copy=tmp_path / "copy", framework="numpy")


@pytest.mark.parametrize("kind", ["memory", "engine"])
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["dead", "frozen"])
def test_a_serving_loop_goes_on_while_the_server_is_away(how, kind, tmp_path, caplog):
    run, (port,) = Run(tmp_path / "stream").publish(), free_ports(1)
    with serving(tmp_path / "stream", f"--port={port}") as (server, url):
        subscriber = make_reader(kind, url, run, tmp_path)
        server.send_signal(how)
        wait_for(lambda: subscriber.fetch(timeout=0.1) is None and caplog.text, 30)
        assert [subscriber.fetch(timeout=0.1), subscriber.fetch()] == [None, None]
        with pytest.raises(wp.StoreError, match="not answering"):
            subscriber.sync(0.2) if kind == "memory" else subscriber.fetch(0.2, sequence=1)
        server.kill()
    with serving(tmp_path / "stream", f"--port={port}"):
        assert wait_for(lambda: subscriber.fetch(timeout=0.1)).version.digest == run.digests[0]
    assert [("not answering" in m, "answering again" in m) for m in caplog.messages] == [
        (True, False),
        (False, True),
    ]


def test_a_download_goes_on_behind_a_fetch_that_gave_up(tmp_path):
    run, far, is_up = Run(tmp_path, size=300_000).publish(20), Remote(tmp_path), threading.Event()
    subscriber = wp.Subscriber(far, held := run.blank())
    far.before = lambda _, key: key.startswith("objects") and is_up.wait(60)
    try:
        assert subscriber.fetch(timeout=0.1) is None
    finally:
        is_up.set()

    def downloads():
        return [key for key in far.asked if key.startswith("objects")]

    wait_for(lambda: len(downloads()) == 21)
    subscriber.fetch(timeout=60).commit()
    assert (len(downloads()), wp.digest(held)) == (21, run.digests[-1])


def test_a_slow_download_is_waited_for(tmp_path):
    run = Run(tmp_path).publish()

    def trickle(request):
        path = tmp_path / request.path.lstrip("/")
        if not path.is_file() or path.stat().st_size < 40_000:
            return answer_from(tmp_path, request)
        data = path.read_bytes()
        request.reply(200, data, cut_at=0)
        for start in range(0, len(data), 1500):
            time.sleep(0.1)
            request.wfile.write(data[start : start + 1500])
        return None

    with mock_server(trickle) as url:
        assert wp.Subscriber(url, run.blank()).fetch(0.1).version.digest == run.digests[0]


def test_an_outage_does_not_hide_the_age_of_the_weights(tmp_path):
    run = Run(tmp_path)
    with wp.Server(tmp_path, connections=16) as server:
        subscriber = wp.Subscriber(server.url, run.blank(), max_age=3)
        run.publish()
        subscriber.sync()
    with pytest.raises(wp.TrustError, match="s old"):
        wait_for(lambda: subscriber.fetch(timeout=0.1))


def test_a_fetch_does_not_queue_behind_a_longer_one(tmp_path):
    run = Run(tmp_path).publish()
    subscriber = wp.Subscriber(tmp_path, run.blank())
    subscriber.sync()
    waiter = threading.Thread(target=subscriber.fetch, args=(100,))
    waiter.start()
    time.sleep(0.3)
    assert subscriber.fetch(timeout=0.1) is None
    assert waiter.is_alive()
    run.publish()
    waiter.join()


@pytest.mark.parametrize("trouble", ["dead server", "wrong path", "failing hook"])
def test_a_follower_logs_trouble_once_and_then_recovery(trouble, tmp_path):
    stream, log, (port,) = tmp_path / "stream", tmp_path / "log", free_ports(1)
    url = f"http://127.0.0.1:{port}" if trouble == "dead server" else stream
    run = Run(stream).publish(trouble != "wrong path")
    hook = f"test '{trouble}' != 'failing hook' -o -e {tmp_path}/mended && touch {tmp_path}/done"
    command = [CLI, "sync", url, tmp_path / "out", "--follow", "--timeout=2", "--exec", hook]
    with log.open("w") as errors, running(*command, stderr=errors, stdout=subprocess.DEVNULL):
        wait_for(log.read_text, 15)
        time.sleep(3)
        (tmp_path / "mended").touch()
        run.publish()
        with wp.Server(stream, port=port, connections=16):
            wait_for(lambda: (tmp_path / "done").exists() and log.read_text().count("\n") > 1)
            first, second = log.read_text().splitlines()
    assert "trying again" in first or "check the URL" in first
    assert "again" in second or "now holds" in second


@pytest.mark.parametrize(("keep_every_step", "steps"), [(True, (2, 0)), (False, (5, 5))])
def test_uploads_that_pile_up_are_logged_once_and_so_is_catching_up(
    keep_every_step, steps, tmp_path, caplog
):
    far, is_up = Remote(tmp_path), threading.Event()
    run = Run(far, keep_every_step=keep_every_step).publish()
    run.publisher.flush()
    far.before = lambda call, _: call == "put" and is_up.wait(60)
    try:
        run.publish(steps[0])
        wait_for(lambda: caplog.text, 15)
        run.publish(steps[1])
    finally:
        is_up.set()
    run.publisher.close()
    assert [("piling up" in m, "caught up" in m) for m in caplog.messages] == [
        (True, False),
        (False, True),
    ]
    run.join(tmp_path)


WORKER = """
import sys, numpy as np, weightpulse as wp
held = {"w": np.zeros(40 << 20, np.uint8)}
wp.Subscriber(sys.argv[1], held, downloads=sys.argv[2]).sync()
print(wp.digest(held))
"""


@pytest.mark.parametrize("kind", ["folder", "memory"])
def test_a_worker_that_gets_most_of_an_anchor_in_each_life_finishes_in_its_second(kind, tmp_path):
    stream, out = tmp_path / "stream", tmp_path / "out"
    run, chunks, lock = Run(stream, size=40 * MEBIBYTE).publish(), [], threading.Lock()

    def ration(request):
        start, end = request.asked_range(40 * MEBIBYTE)
        with lock:
            if request.path.startswith("/objects") and end - start == 4 * MEBIBYTE:
                if len(chunks) == 7:
                    return request.reply(503)
                chunks.append(start)
        return answer_from(stream, request)

    with mock_server(ration) as url:
        command = (
            [CLI, "sync", url, out]
            if kind == "folder"
            else [sys.executable, "-c", WORKER, url, out]
        )
        with running(*command, stderr=subprocess.PIPE) as worker:
            assert "not answering" in worker.stderr.readline()
            worker.kill()
        assert sum(path.stat().st_size for path in out.iterdir()) < 41 * MEBIBYTE
        # A newer anchor is no reason to start again.
        run.publish()
        wp.merge(stream, anchor=True)
        chunks.clear()
        done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)
    assert len(chunks) == 3
    assert (wp.digest(out) if kind == "folder" else done.stdout.strip()) == run.digests[-1]
    assert not (out / ".weightpulse.download").exists()


def test_a_download_file_that_makes_no_sense_is_replaced(tmp_path):
    run = Run(tmp_path / "stream", size=5 * MEBIBYTE).publish()
    (tmp_path / "out").mkdir()
    (tmp_path / "out/.weightpulse.download").write_bytes(b"\xff" * 5000)
    with wp.Server(tmp_path / "stream", connections=16) as server:
        cli("sync", server.url, tmp_path / "out")
    assert wp.digest(tmp_path / "out") == run.digests[-1]
