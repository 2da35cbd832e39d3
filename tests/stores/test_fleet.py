"""Workers report, through stores and relays, and the trainer, `status` and the page tell of it."""

import json
import os
import pty
import shutil
import subprocess
import sys
import threading
import urllib.error
import urllib.request

import pytest
import torch

import weightpulse as wp
import weightpulse.torch
from support.programs import CLI, cli, cli_json, free_ports, isolated, running, wait_for
from support.weights import Trainer, bits, blank

ODD_NAME = '<img src=x> "é" \\'


def request(url, data=None, **headers):
    asked = urllib.request.Request(url, data, headers, method="GET" if data is None else "PUT")
    try:
        with urllib.request.urlopen(asked) as reply:
            return reply.status, reply.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def held_by(publisher):
    return {worker.name: worker.sequence for worker in publisher.workers()}


def test_reports_come_through_the_store_and_a_chain_of_relays(tmp_path):
    trainer, publisher = Trainer(), wp.Publisher(tmp_path)
    assert (publisher.workers(), publisher.wait_for(1, timeout=0)) == ([], False)
    publisher.publish(trainer.step(), 0)
    with wp.Server(tmp_path) as origin, wp.Server(origin.url) as a, wp.Server(a.url) as b:
        urls = {"w2": tmp_path, "w10": origin.url, ODD_NAME: b.url, None: b.url}
        workers = {
            n: wp.Subscriber(url, blank(trainer.weights()), name=n) for n, url in urls.items()
        }
        wait_for(lambda: held_by(publisher) == {ODD_NAME: 0, "w2": 0, "w10": 0})
        for worker in workers.values():
            worker.sync()
        assert publisher.wait_for(1, workers=3, timeout=30)
        publisher.publish(trainer.step(), 1)
        update = workers[ODD_NAME].fetch(timeout=30)
        assert not publisher.wait_for(2, workers=1, timeout=0.7)
        update.commit()
        assert publisher.wait_for(2, workers=1, timeout=30)
        assert publisher.wait_for(1, timeout=0)
        assert not publisher.wait_for(2, timeout=0)
        assert not publisher.wait_for(1, workers=4, timeout=0)
        assert publisher.workers()[0].pause_seconds == update.info.pause_seconds > 0

        for url in (tmp_path, b.url):
            status = cli_json("status", url)
            assert [
                (each["name"], each["sequence"], each["lag"]) for each in status["workers"]
            ] == [*[(ODD_NAME, 2, 0), ("w2", 1, 1), ("w10", 1, 1)]]
            assert (status["head"]["sequence"], len(status["recent"])) == (2, 2)
        assert "current workers: 1 of 3" in cli("status", tmp_path).stdout
        metrics = request(f"{origin.url}/metrics")[1].splitlines()
        assert {"weightpulse_head_sequence 2", 'weightpulse_worker_lag{name="w2"} 1'} <= {*metrics}
        assert r'weightpulse_worker_lag{name="<img src=x> \"é\" \\"} 0' in metrics


def test_a_version_of_an_earlier_stream_counts_for_nothing(tmp_path):
    weights = Trainer().step()
    wp.Publisher(tmp_path / "old").publish(weights, 0)
    wp.sync(tmp_path / "old", tmp_path / "model", name="w")
    publisher = wp.Publisher(tmp_path / "new")
    publisher.publish(weights, 0)
    shutil.copytree(tmp_path / "old/workers", tmp_path / "new/workers")
    assert held_by(publisher) == {"w": 0}


def test_a_shared_name_and_an_unreadable_report_show_through_relays(tmp_path):
    trainer, publisher = Trainer(), wp.Publisher(tmp_path)
    publisher.publish(trainer.step(), 0)
    with wp.Server(tmp_path) as origin, wp.Server(origin.url) as relay:
        assert "no worker has reported" in cli("status", relay.url).stdout
        assert "No worker has reported" in request(f"{relay.url}/")[1]
        live, stuck = (wp.Subscriber(relay.url, blank(trainer.weights()), name="w") for _ in "ab")
        live.sync()
        stuck.sync()
        wait_for(lambda: "2 workers share" in str(publisher.workers()))
        assert publisher.wait_for(1, timeout=30)
        publisher.publish(trainer.step(), 1)
        live.fetch(timeout=30).commit()
        assert not publisher.wait_for(2, workers=1, timeout=0.7)
        assert 'weightpulse_worker_lag{name="w"} 1' in request(f"{origin.url}/metrics")[1]
        del stuck
        assert publisher.wait_for(2, timeout=25)

        (tmp_path / "workers/link").symlink_to("elsewhere")
        assert not publisher.wait_for(2, timeout=0)
        shown = cli("status", relay.url).stdout
        assert "current workers: 1 of 2" in shown
        assert "workers/link  (this report cannot be read" in shown
        assert str(tmp_path) not in shown


def test_a_folder_is_one_worker_however_it_is_spelled(tmp_path):
    publisher, trainer = wp.Publisher(tmp_path / "run"), Trainer()
    sync = ["sync", tmp_path / "run", "--name=w"]
    for name in "ab":
        (tmp_path / name).mkdir()
    for spelling in ("model", "./model/", tmp_path / "a/model"):
        published = publisher.publish(trainer.step(), 0)
        cli(*sync, spelling, cwd=tmp_path / "a")
        assert publisher.wait_for(published.sequence, workers=1, timeout=0)
    published = publisher.publish(trainer.step(), 0)
    cli(*sync, "model", cwd=tmp_path / "b")
    assert not publisher.wait_for(published.sequence, timeout=0)


def test_one_path_in_two_containers_is_two_workers(tmp_path):
    publisher, trainer = wp.Publisher(tmp_path / "run"), Trainer()
    sync = [CLI, "sync", tmp_path / "run", tmp_path / "model", "--name=w"]
    publisher.publish(trainer.step(), 0)
    cli(*sync[1:])
    published = publisher.publish(trainer.step(), 1)
    isolated(*sync)
    assert not publisher.wait_for(published.sequence, timeout=0)


def test_a_name_creates_no_mistyped_folder_and_must_be_text(tmp_path):
    cli("sync", tmp_path / "typo", tmp_path / "model", "--name=w", code=3)
    assert not (tmp_path / "typo").exists()
    for name in ("", "a\nb", "x" * 101):
        with pytest.raises(wp.InvalidArgument, match="name"):
            wp.Subscriber(tmp_path, Trainer().step(), name=name)


def test_a_follower_reports_once_its_hook_works_and_answers_a_probe(tmp_path):
    url, (port,) = tmp_path / "stream", free_ports(1)
    publisher = wp.Publisher(url)
    publisher.publish(Trainer().step(), 0)
    follow = ["sync", url, tmp_path / "model", "--follow", "--name=f", f"--probe=127.0.0.1:{port}"]
    with running(CLI, *follow, f"--exec=test -e {tmp_path}/ready"):
        (worker,) = wait_for(lambda: [each for each in publisher.workers() if each.error])
        assert (worker.sequence, worker.error[:7]) == (0, "IoError")
        assert request(f"http://127.0.0.1:{port}/health") == (200, "ok\n")
        (tmp_path / "ready").touch()
        assert publisher.wait_for(1, timeout=30)
        assert publisher.workers()[0].error is None
    with running(CLI, "status", url, "--watch", "--json", stdout=subprocess.PIPE) as watching:
        assert json.loads(watching.stdout.readline())["head"]["step"] == 0
        publisher.publish(Trainer().step(), 1)
        wait_for(lambda: json.loads(watching.stdout.readline())["head"]["step"] == 1)


def test_engines_report_and_a_failed_write_holds_nothing(tmp_path):
    weights, publisher = Trainer().step(), wp.Publisher(tmp_path, codec="absolute")
    publisher.publish(weights, 0)
    engine = wp.EngineSubscriber(tmp_path, name="engine")
    engine.fetch().commit(lambda: None)
    places = [wp.torch.Placement(name, tensor) for name, tensor in blank(weights).items()]
    placed = wp.torch.PlacedSubscriber(tmp_path, places, name="placed")
    placed.fetch().commit()
    assert publisher.wait_for(1, workers=2, timeout=30)
    publisher.publish(Trainer(seed=1).step(), 1)
    with pytest.raises(ZeroDivisionError):
        engine.fetch().commit(lambda: 1 / 0)
    wait_for(lambda: held_by(publisher) == {"engine": 0, "placed": 1})


def test_an_encrypted_stream_reports_only_the_kind_of_an_error(tmp_path):
    wp.keygen(tmp_path / "run")
    url, secret = tmp_path / "stream", tmp_path / "run.secret"
    publisher, held = wp.Publisher(url, secret=secret), {"hidden": torch.zeros(4)}
    publisher.publish(held, 0)
    with wp.Server(url) as server:
        worker = wp.Subscriber(server.url, held, name="w", secret=secret)
        digest = worker.sync().version.digest
        assert publisher.wait_for(1, workers=1, timeout=30)
        assert digest not in request(f"{server.url}/workers/all")[1]
        publisher.publish({"private": torch.zeros(4)}, 1, anchor=True)
        with pytest.raises(wp.SchemaMismatch):
            worker.sync()
        wait_for(lambda: [each.error for each in publisher.workers()] == ["SchemaMismatch"])
        assert "as when it is encrypted" in request(f"{server.url}/")[1]


def test_reports_need_the_token_are_bounded_and_can_be_turned_off(tmp_path, caplog):
    weights, publisher = Trainer().step(), wp.Publisher(tmp_path)
    publisher.publish(weights, 0)
    first = b'{"kind": "reports", "time": 0}'
    line = {"name": "w", "sequence": 1, "time": 0, "pause": 0, "made": 0, "heard": 0}
    with wp.Server(tmp_path, token="word") as server:

        def put(*changes, token="word", key="workers/x", **headers):
            body = b"\n".join([first, *(json.dumps(line | each).encode() for each in changes)])
            return request(f"{server.url}/{key}", body, Authorization=f"Bearer {token}", **headers)

        assert put({}, token="other")[0] == 401
        assert put({}, key="head")[0] == 405
        assert put({}, **{"Content-Length": str(7 << 20)})[0] == 413
        for bad in ({"name": "\x1b"}, {"sequence": -1}, {"error": "x" * 301}, {"made": None}):
            assert put(bad)[0] == 400
        for bad in ({"id": "a" * 18}, {"digest": "xy"}, {"ended": 1}, {"sequence": 3e127}):
            assert put(bad)[0] == 400
        assert put(*[{}] * 5001)[0] == 400
        assert request(f"{server.url}/workers/all")[0] == request(f"{server.url}/")[0] == 401
        assert request(f"{server.url}/", Authorization="Basic eDp3b3Jk")[0] == 200
        assert request(f"{server.url}/head", Authorization="Basic eDp3b3Jk")[0] == 401
    with wp.Server(tmp_path, reports=False) as server:
        held = blank(weights)
        worker = wp.Subscriber(server.url, held, name="w")
        worker.sync()
        wait_for(lambda: "takes no reports" in caplog.text)
    assert bits(held) == bits(weights)
    assert not (tmp_path / "workers").exists()


def test_tls(tmp_path):
    weights, publisher = Trainer(rows=20_000).step(), wp.Publisher(tmp_path / "stream")
    publisher.publish(weights, 0)
    for name in ("own", "other"):
        make = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test"
        make += f" -addext subjectAltName=IP:127.0.0.1 -keyout {name}.key -out {name}.pem"
        subprocess.run(make.split(), cwd=tmp_path, check=True, capture_output=True)
    serve = ["serve", tmp_path / "stream", "--port=0", "--tls-certificate", tmp_path / "own.pem"]
    assert "matching pair" in cli(*serve, "--tls-key", tmp_path / "other.key", code=2).stderr
    with running(
        CLI, *serve, "--tls-key", tmp_path / "own.key", "--json", stdout=subprocess.PIPE
    ) as server:
        url = json.loads(server.stdout.readline())["url"]
        assert url.startswith("https://")
        cli("sync", url, tmp_path / "model", "--ca-file", tmp_path / "other.pem", code=9)
        cli("sync", url, tmp_path / "model", "--ca-file", tmp_path / "own.pem", "--name=w")
        assert publisher.wait_for(1, timeout=30)
    assert wp.digest(tmp_path / "model") == wp.digest(weights)


def test_results_carry_their_times_and_calls_tell_their_progress(tmp_path):
    weights, told = Trainer().step(), []
    published = wp.Publisher(tmp_path, progress=lambda *a: told.append(a)).publish(weights, 0)
    assert min(published.wait_seconds, published.encode_seconds, published.upload_seconds) > 0
    assert told[-1][1:] == (published.dense_bytes,) * 2
    synced = wp.Subscriber(tmp_path, blank(weights), progress=lambda *a: told.append(a)).sync()
    assert min(synced.download_seconds, synced.prepare_seconds, synced.pause_seconds) > 0
    assert "downloading" in {stage for stage, _, _ in told}
    with pytest.raises(ZeroDivisionError):
        wp.verify(tmp_path, progress=lambda *_: 1 / 0)


SLOW_SYNC = """
import sys, time, numpy, weightpulse
weights = {"w": numpy.random.default_rng(0).integers(256, size=13 << 20, dtype="u1")}
weightpulse.Publisher(sys.argv[1]).publish(weights, 0)
class Slow:
    put = create = remove = list = print
    def get(self, key, offset=0, length=None):
        time.sleep(offset >> 22 and 2 * (offset >> 22) - 1.5)
        return weightpulse.open_store(sys.argv[1]).get(key, offset, length)
weightpulse.verify(Slow())
"""


def test_a_long_stage_shows_a_bar_on_a_terminal(tmp_path):
    ours, theirs = pty.openpty()
    subprocess.run([sys.executable, "-c", SLOW_SYNC, tmp_path], stderr=theirs, check=True)
    os.write(theirs, b"end")
    shown = os.read(ours, 1 << 16).decode()
    assert "downloading [###" in shown
    assert "encoding" not in shown


def test_another_thread_publishes_while_one_waits(tmp_path):
    weights, publisher = Trainer().step(), wp.Publisher(tmp_path)
    worker = wp.Subscriber(tmp_path, blank(weights), name="w")

    def work():
        publisher.publish(weights, 0)
        worker.sync()

    threading.Timer(0.2, work).start()
    assert publisher.wait_for(1, timeout=30)


BROWSE = """
import json, sys, numpy, weightpulse
from playwright.sync_api import sync_playwright

folder, name = sys.argv[2:]
weights = {"w": numpy.zeros(5000, "f4")}
with weightpulse.Publisher(folder) as publisher, weightpulse.Server(folder, token="word") as server:
    workers = []
    for step in range(12):
        weights["w"][: 40 * step] += 1
        publisher.publish(weights, 10 * step)
        if step > 8:
            held = {"w": weights["w"].copy()}
            workers.append(weightpulse.Subscriber(folder, held, name=f"{name} {step}"))
            workers[-1].sync()
    assert publisher.wait_for(10, workers=3, timeout=30)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=sys.argv[1])
        page = browser.new_page(http_credentials={"username": "any", "password": "word"})
        requests, problems = set(), []
        page.on("request", lambda request: requests.add(request.url))
        page.on("console", lambda message: problems.append(message.text))
        page.goto(server.url)
        print(json.dumps({
            "others": [*requests - {server.url + "/"}, *problems],
            "verdict": page.inner_text("#verdict"),
            "names": page.locator("td:first-child").all_inner_texts(),
            "foreign": page.locator("img, script").count(),
            "plots": page.locator("figure polyline").count(),
        }))
        page.screenshot(path=folder + "/page.png", full_page=True)
"""


def test_the_page_in_a_browser(tmp_path):
    command = [sys.executable, "-c", BROWSE, shutil.which("chromium"), tmp_path, ODD_NAME]
    found = json.loads(isolated(*command, HOME=tmp_path))
    assert (found["others"], found["foreign"], found["plots"]) == ([], 0, 3)
    assert found["names"] == [f"{ODD_NAME} {step}" for step in (9, 10, 11)]
    assert "Version 12 (step 110)" in found["verdict"]
    assert "1 of 3" in found["verdict"]
