"""A transfer is never trusted for its status code, and never waited on for ever."""

import itertools
import os
import signal
import threading
import time

import pytest

import weightpulse as wp
from support.mock_server import mock_server
from support.weights import Trainer, bits, blank


@pytest.fixture(scope="module")
def stream(tmp_path_factory):
    """A stream whose anchor has three chunks, and its weights."""
    folder, trainer = tmp_path_factory.mktemp("stream"), Trainer(rows=14_000)
    with wp.Publisher(folder) as publisher:
        for step in range(2):
            publisher.publish(trainer.step(), step=step)
    return folder, trainer.weights()


def serving(folder, send):
    def answer(request):
        path = folder / request.path[1:]
        if not path.is_file():
            return request.reply(404)
        data = path.read_bytes()
        start, end = request.asked_range(len(data))
        return (
            send(request, data, start, end)
            if len(data) > 1 << 20
            else request.reply_range(data, start, end)
        )

    return mock_server(answer)


SERVERS = {
    "ignores ranges": (True, lambda r, data, start, end: r.reply(200, data)),
    "honours ranges with 200": (
        True,
        lambda r, data, start, end: r.reply_range(data, start, end, 200),
    ),
    "starts early": (True, lambda r, data, start, end: r.reply_range(data, start // 2, end)),
    "sends too much": (True, lambda r, data, start, end: r.reply_range(data, start, len(data))),
    "caches a bad copy": (
        True,
        lambda r, data, start, end: r.reply_range(
            data if r.headers["Cache-Control"] else data[::-1], start, end
        ),
    ),
    "starts late": (False, lambda r, data, start, end: r.reply_range(data, start + 1, end)),
    "lies about the offset": (
        False,
        lambda r, data, start, end: r.reply_range(b"x" + data, start, end),
    ),
    "swaps the object": (
        False,
        lambda r, data, start, end: r.reply_range(data[::-1] if start else data, start, end),
    ),
    "sends a page": (
        False,
        lambda r, data, start, end: r.reply(200, b"<html>Please log in</html>"),
    ),
}


@pytest.mark.parametrize(("succeeds", "send"), SERVERS.values(), ids=SERVERS)
def test_the_result_is_exact_or_an_error(stream, succeeds, send):
    folder, weights = stream
    held = blank(weights)
    with serving(folder, send) as url:
        subscriber = wp.Subscriber(wp.open_store(url, timeout=30 if succeeds else 1), held)
        if succeeds:
            subscriber.sync()
        else:
            with pytest.raises((wp.CorruptData, wp.StoreError)):
                subscriber.sync()
    assert bits(held) == bits(weights if succeeds else blank(weights))


def test_a_broken_download_resumes_without_repeating_a_byte(stream):
    folder, weights = stream
    sent = []

    def close_early(request, data, start, end):
        sent.append(min(end - start, 700_000))
        request.reply_range(data, start, end, cut_at=700_000)

    held = blank(weights)
    with serving(folder, close_early) as url:
        wp.Subscriber(url, held).sync()
    assert bits(held) == bits(weights)
    assert sum(sent) == wp.inspect(folder).links[0].bytes


@pytest.mark.parametrize("trickle", [False, True])
def test_a_silent_or_trickling_server_is_given_up_on(trickle):
    healthy = threading.Event()

    def answer(request):
        if trickle and not healthy.is_set():
            request.reply(200, headers={"Content-Length": 1000})
            for _ in itertools.takewhile(lambda _: not healthy.is_set(), range(999)):
                request.wfile.write(b"x")
                time.sleep(0.1)
        healthy.wait(60)
        request.reply(200, b"fine")

    with mock_server(answer) as url:
        store = wp.open_store(
            url.replace("//", "//user:password@") + "?signature=hidden", timeout=0.5
        )
        with pytest.raises(wp.StoreError, match=r"silent|slow") as raised:
            store.get("head")
        assert f"GET {url}/head failed" in str(raised.value), "it shows a secret"
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            wp.open_store(url).get("head")
        healthy.set()
        assert store.get("head") == b"fine"
