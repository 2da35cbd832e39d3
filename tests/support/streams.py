"""Small streams of NumPy weights, and stores and servers that misbehave on request."""

import contextlib
import http.client
import json
import re
import subprocess
import threading

import numpy as np

import weightpulse as wp
from support.programs import CLI, running

MEBIBYTE = 1 << 20


class Run:
    """A trainer whose one tensor starts as noise, and changes a few bytes at each step."""

    def __init__(self, url, size=50_000, changes=20, **options):
        self.random = np.random.default_rng(0)
        self.weights = {"w": self.random.integers(0, 256, size, dtype=np.uint8)}
        self.changes, self.digests = changes, []
        self.publisher = wp.Publisher(url, **options)

    def publish(self, steps=1, **options):
        for _ in range(steps):
            self.weights["w"][self.random.integers(0, self.weights["w"].size, self.changes)] += 1
            published = self.publisher.publish(self.weights, len(self.digests), **options)
            self.digests.append(published.digest)
        return self

    def blank(self):
        return {"w": np.zeros_like(self.weights["w"])}

    def join(self, url, **options):
        """Check that a new worker reaches the newest weights, and return how."""
        held = self.blank()
        synced = wp.Subscriber(url, held, **options).sync()
        assert wp.digest(held) == self.digests[-1]
        return synced


class Remote:
    """A store that counts as far away. `before(call, key)` may raise or block."""

    def __init__(self, url):
        self.inner, self.asked, self.sent = wp.open_store(url), [], 0
        self.before = lambda call, key: None
        self._lock = threading.Lock()

    def get(self, key, offset=0, length=None):
        self.asked.append(key)
        self.before("get", key)
        data = self.inner.get(key, offset, length)
        with self._lock:
            self.sent += len(data or b"")
        return data

    def put(self, key, chunks):
        self.before("put", key)
        self.inner.put(key, chunks)

    def create(self, key, chunks):
        self.before("create", key)
        return self.inner.create(key, chunks)

    def remove(self, key):
        self.inner.remove(key)

    def list(self, folder):
        return self.inner.list(folder)


def answer_from(folder, request, missing=404):
    """Answer a request to a mock server as a static host would."""
    path = folder / request.path.lstrip("/")
    if not path.is_file():
        return request.reply(missing)
    data = path.read_bytes()
    return request.reply_range(data, *request.asked_range(len(data)))


@contextlib.contextmanager
def serving(url, *options):
    """Yield a `weightpulse serve` process, and its URL."""
    command = [CLI, "serve", url, "--json", "--connections=64", *(options or ["--port=0"])]
    with running(*command, stdout=subprocess.PIPE) as process:
        yield process, json.loads(process.stdout.readline())["url"]


def ask(url, path, method="GET", **headers):
    connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=30)
    connection.request(method, path, headers=headers)
    response = connection.getresponse()
    return response.status, response.read()


def metric(url, name):
    text = ask(url, "/metrics")[1].decode()
    return int(re.search(rf"^weightpulse_{name} (\d+)", text, re.MULTILINE)[1])
