"""One server of each engine that follows by itself and keeps its KV. The tests run in order."""

import contextlib
import itertools
import random
import re
import subprocess
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

import weightpulse as wp
from engines.checks import ENGINES
from engines.run import Run, save_model
from support.engines import PROMPT, Vllm
from support.programs import CLI, PROMTOOL, cli, cli_json, wait_for
from weightpulse.vllm import Client

VERSIONS = 8
OPTIONS = {"vllm": ["--api-key", "a-key", "--enable-scale-out"], "sglang": ["--enable-metrics"]}


class Fleet:
    """A stream and its server, which has nothing but the settings and an API key."""

    def __init__(self, engine, folder):
        self.engine, self.folder, self.url = engine, folder, folder / "run"
        self.model = save_model("dense", folder / "model")
        (folder / "key").write_text("a-key")
        self.server = self.start()
        self.client = Client(self.server.address, api_key="a-key")
        self.expected = {}

    def start(self, port=None):
        settings = {"url": self.url, "follow": True, "kv_cache": "keep"}
        options = OPTIONS[self.engine]
        server = ENGINES[self.engine](
            self.model, *options, port=port, settings=settings, VLLM_SERVER_DEV_MODE=None
        )
        server.key = "a-key"
        return server

    def generate(self, *arguments):
        """With no prefix from the cache."""
        return self.server.generate(*arguments, cache_salt=uuid.uuid4().hex)

    def command(self, *options):
        key = ["--api-key-file", self.folder / "key"]
        return ["update", self.url, self.server.address, *key, *options]

    @contextlib.contextmanager
    def under_load(self, tolerated=()):
        """Gives the list of replies. Each of one version must have that version's logprobs."""
        replies, is_done = [], threading.Event()

        def ask():
            while not is_done.is_set():
                try:
                    replies.append(self.generate())
                except tolerated:
                    time.sleep(0.02)

        with ThreadPoolExecutor() as pool:
            load = pool.submit(ask)
            try:
                yield replies
            finally:
                is_done.set()
        load.result()
        for reply in replies:
            assert len(reply.logprobs) == 4
            assert set(reply.versions) <= self.expected.keys()
            if len(reply.versions) == 1:
                assert reply.logprobs == self.expected[reply.versions[0]]


@pytest.fixture(scope="module", params=ENGINES)
def engine(request):
    return request.param


@pytest.fixture(scope="module")
def fleet(engine, tmp_path_factory):
    made = Fleet(engine, tmp_path_factory.mktemp("fleet"))
    made.server.__enter__()
    yield made
    made.server.kill()
    print(made.server.log())


def test_it_is_ready_once_it_is_current(fleet):
    server = fleet.server
    assert (server.answers("health"), server.answers(*server.request(1, PROMPT))) == (503, 503)
    assert (server.status()["ready"], server.status()["version"]) == (False, None)
    # SGLang's stream has no anchor, so it must make do with the checkpoint that it started from.
    start = fleet.model if fleet.engine == "sglang" else None
    fleet.run = Run(fleet.model, fleet.url, "relative", start_from=start)
    for sequence in range(1, VERSIONS + 1):
        server.await_version(sequence if sequence == 1 else fleet.run.step())
        reply = fleet.generate()
        assert reply.versions == [str(sequence)]
        assert reply.logprobs not in fleet.expected.values()
        fleet.expected[str(sequence)] = reply.logprobs
    wait_for(lambda: server.answers("health") == 200)
    assert fleet.run.publisher.wait_for(VERSIONS, timeout=30)


def test_it_is_pinned_and_follows_a_tag(fleet):
    server, client = fleet.server, fleet.client
    wp.tag(fleet.url, "live", sequence=3, start_from=fleet.model)
    cli(*fleet.command("--tag", "live"))
    wp.tag(fleet.url, "live", sequence=5, force=True)
    time.sleep(1.5)
    assert (fleet.generate().versions, server.status()["lag"]) == (["3"], VERSIONS - 3)
    assert client.follow(tag="live").info.version.sequence == 5
    with pytest.raises(wp.NotFound, match="lvie"):
        client.follow(tag="lvie")
    wp.tag(fleet.url, "live", sequence=2, force=True, start_from=fleet.model)
    server.await_version(2)
    assert fleet.generate().logprobs == fleet.expected["2"]
    client.aim(follow=True)
    server.await_version(VERSIONS)
    body = {"prompt": PROMPT, "max_tokens": 2}
    if isinstance(server, Vllm):
        (choice,) = server.call("v1/completions", body)["choices"]
        assert choice["weight_versions"] == [{"version": str(VERSIONS), "start": 0, "end": 2}]


def test_a_call_chooses_only_the_version(fleet, folder):
    address, before = fleet.server.address, fleet.server.status()
    with pytest.raises(wp.IoError, match="API key"):
        Client(address).update(1)
    Run(fleet.model, folder / "forged").step()
    with pytest.raises(wp.TrustError, match='another "url"'):
        Client(address, folder / "forged", api_key="a-key").update(2)
    for more in (["--sequence", 2], ["--tag", "live"]):
        wp.tag(folder / "forged", "live", force=True)
        command = ["update", folder / "forged", *fleet.command(*more)[2:]]
        assert "other weights" in cli(*command, code=10).stderr
    for body in ({}, [], {"sequence": -1}, {"sequence": 1, "url": "/etc"}, {"tag": "../x"}):
        assert fleet.server.answers("v1/weightpulse", body) == 400
    after = fleet.server.status()
    assert (after["target"], after["version"]) == (before["target"], before["version"])


def test_kept_kv_never_reaches_a_new_request(fleet):
    """The long request begins and ends on version 1, and makes KV of version 2 in between."""
    server, client = fleet.server, fleet.client
    client.update(1)
    with ThreadPoolExecutor() as pool:
        long = pool.submit(server.generate, 700)
        time.sleep(0.3)
        for sequence in (2, 1):
            client.update(sequence)
            time.sleep(0.2)
    assert long.result().versions == ["1", "2", "1"]
    retried = (
        "num_preemptions_total" if isinstance(server, Vllm) else "num_retracted_requests_total"
    )
    assert not re.search(rf"{retried}\S* [1-9]", server.call("metrics").decode())
    prompt = PROMPT + long.result().tokens
    assert server.logprobs(prompt=prompt) == fleet.generate(4, prompt).logprobs
    for sequence in (2, 1):
        client.update(sequence)
        assert server.logprobs() == fleet.expected[str(sequence)]


def test_callers_that_race_and_die(fleet):
    server, first = fleet.server, fleet.server.status()["updates"]
    seen = []

    def call_until_done(seed):
        draw, codes = random.Random(seed), set()
        while len(list(itertools.groupby(seen))) <= 200:
            command = fleet.command("--sequence", draw.randint(1, VERSIONS))
            caller = subprocess.Popen(list(map(str, [CLI, *command])), stderr=-3, stdout=-3)
            with contextlib.suppress(subprocess.TimeoutExpired):
                caller.wait(draw.uniform(0, 0.08) if draw.random() < 0.3 else 60)
            caller.kill()
            codes.add(caller.wait())
            seen.append(server.status()["version"]["sequence"])
            time.sleep(draw.uniform(0, 0.3))
        return codes

    with fleet.under_load() as replies, ThreadPoolExecutor() as pool:
        codes = set().union(*pool.map(call_until_done, range(3)))
    assert codes == {0, 10, -9}
    assert server.status()["updates"] > first + 200
    assert len({each.versions[0] for each in replies}) == VERSIONS
    fleet.client.update(VERSIONS)
    wp.sync(fleet.url, fleet.folder / "synced", start_from=fleet.model)
    (fleet.folder / "synced/config.json").write_text((fleet.model / "config.json").read_text())
    with ENGINES[fleet.engine](fleet.folder / "synced", WEIGHTPULSE_WORKER=None) as fresh:
        assert server.logprobs() == fresh.logprobs()


def test_its_reports_and_metrics_agree(fleet):
    done = fleet.client.update(VERSIONS - 1)
    text, name = fleet.server.call("metrics").decode(), fleet.server.status()["name"]
    ours = "".join(re.findall(r"^.*weightpulse_.*\n", text, re.MULTILINE))
    subprocess.run([PROMTOOL, "check", "metrics"], input=ours, text=True, check=True)
    assert f"{fleet.engine}:" in text
    values = {n: float(v) for n, v in re.findall(r"^weightpulse_worker_(\w+){.*} (.*)", text, re.M)}
    assert (values["lag"], values["pinned"], values["error"]) == (1, 1, 0)
    assert (values["bytes"], values["pause_seconds"]) == (
        done.info.bytes,
        pytest.approx(done.pause),
    )
    wait_for(lambda: fleet.run.publisher.workers()[0].lag == 1)
    (worker,) = cli_json("status", fleet.url)["workers"]
    assert (worker["name"], worker["pause_seconds"]) == (name, done.pause)
    assert name.endswith(f":{fleet.server.port}")


def test_a_store_that_is_away_leaves_it_ready(fleet):
    fleet.client.follow()
    fleet.url.rename(away := fleet.folder / "away")
    try:
        with pytest.raises(wp.Error):
            Client(fleet.server.address, api_key="a-key", timeout=2).update(1)
        assert fleet.server.answers("health") == 200
        assert fleet.generate().logprobs == fleet.expected[str(VERSIONS)]
    finally:
        subprocess.run(["rm", "-rf", fleet.url], check=True)
        away.rename(fleet.url)


def test_no_reply_comes_from_the_base_model_after_a_kill(fleet):
    fleet.client.follow()
    with fleet.under_load(tolerated=(OSError, ValueError)) as replies:
        wait_for(lambda: replies)
        fleet.server.kill()
        fleet.server = fleet.start(fleet.server.port)
        before = len(replies)
        wait_for(lambda: len(replies) > before + 20, 600)
    assert {tuple(each.versions) for each in replies} == {(str(VERSIONS),)}
