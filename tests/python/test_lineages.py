"""Streams that start from a checkpoint or from another stream, their channels and their mirrors."""

import re
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch

import weightpulse as wp
from support.models import build, held, load, nudge
from support.programs import CLI, cli, cli_json, running, wait_for
from support.streams import Run, serving
from support.weights import Trainer, bits, blank


def stored(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("family", ["dense", "moe"])
def test_a_model_starts_from_its_own_folder(tmp_path, family):
    start, url = tmp_path / "start", tmp_path / "run"
    build(family).save_pretrained(start)
    trainer, worker = load(family, start), load(family, start)
    with wp.Publisher(url, start_from=start) as publisher:
        assert not any(publisher.publish(nudge(trainer), step).is_anchor for step in (1, 2))
    assert not wp.Subscriber(url, worker).sync().from_anchor
    with pytest.raises(wp.NotFound, match=re.escape(str(start))):
        wp.sync(url, tmp_path / "model")
    wp.sync(url, tmp_path / "model", start_from=start)
    assert held(worker) == held(load(family, tmp_path / "model")) == held(trainer)


def test_a_float32_checkpoint_is_rounded_as_the_steps_are(tmp_path):
    master = {"w": torch.randn(5000), "norm": torch.randn(8)}
    safetensors.torch.save_file(master, start := tmp_path / "start.safetensors")
    worker = {"w": master["w"].bfloat16(), "norm": master["norm"].clone()}
    master["w"][:9] += 1
    with wp.Publisher(tmp_path / "run", dtype="bfloat16", keep="norm", start_from=start) as run:
        assert run.publish(master, 1).changed == 9
    for weights, options in [(blank(worker), {"start_from": start}), (worker, {})]:
        wp.Subscriber(tmp_path / "run", weights, **options).sync()
        assert bits(weights) == bits(master | {"w": master["w"].bfloat16()})


def test_a_fork_on_the_command_line(tmp_path):
    trainer, url, fork = Trainer(), tmp_path / "run", tmp_path / "fork"
    files = [tmp_path / f"{step}.safetensors" for step in range(4)]
    for file in files:
        safetensors.torch.save_file(trainer.step(), file)
    for step in range(3):
        cli("publish", files[step], url, "--step", step)
    cli("sync", url, tmp_path / "model", "--step=1")
    for step in (2, 3):
        done = cli_json("publish", files[step], fork, "--step", step, "--start-from", f"{url}@1")
        assert not done["is_anchor"]
    assert stored(fork) < stored(url) / 4
    assert f"starts from {url}@1" in cli("inspect", fork).stdout
    assert f"{url}@1" in cli("sync", fork, tmp_path / "other", code=3).stderr
    (tmp_path / "model/.weightpulse.json").unlink()
    cli("sync", fork, tmp_path / "model")
    cli("sync", fork, tmp_path / "other", "--start-from", f"{url}@1")
    assert wp.digest(tmp_path / "model") == wp.digest(tmp_path / "other") == wp.digest(files[3])


def test_a_folder_and_an_engine_follow_a_tag_through_a_relay(tmp_path):
    run, seen, stop = Run(tmp_path / "run").publish(5), [], threading.Event()
    with (
        serving(tmp_path / "run") as (_, origin),
        wp.Server(origin) as relay,
        ThreadPoolExecutor() as pool,
    ):
        options = {"tag": "live", "after_sync": seen.append, "stop": stop}
        following = pool.submit(wp.follow, relay.url, tmp_path / "model", **options)
        engine = wp.EngineSubscriber(relay.url, tag="live", host_copy=tmp_path / "copy")
        try:
            for count, step in enumerate([3, 1, 4], 1):
                wp.tag(tmp_path / "run", "live", step=step, force=True)
                update = engine.fetch(60)
                update.commit(lambda *_: None)
                assert (update.version.step, engine.fetch()) == (step, None)
                wait_for(lambda: len(seen) == count)  # noqa: B023
                assert wp.digest(tmp_path / "model") == run.digests[step]
        finally:
            stop.set()
        following.result()
    assert [each.from_anchor for each in seen] == [True, False, False]


def test_a_mirror_follows_a_server(tmp_path):
    wp.keygen(tmp_path / "run")
    keys = {"secret": tmp_path / "run.secret"}
    source, mirror = tmp_path / "source", tmp_path / "mirror"
    run = Run(source, size=9_000_000, **keys).publish(2)
    with serving(source) as (_, url), running(CLI, "copy", url, mirror, "--follow"):
        wait_for((mirror / "head").exists)
        run.publish(2)
        wp.tag(source, "best", step=2, **keys)
        wait_for((mirror / "tag-list").exists)
        assert wp.copy(url, mirror) == 4
    assert wp.verify(mirror, **keys) == wp.verify(source, **keys)
    run.join(mirror, **keys)
    Run(tmp_path / "another").publish()
    assert "is not from" in cli("copy", tmp_path / "another", mirror, code=10).stderr


def test_epochs_tags_and_metadata_are_shown(tmp_path):
    url, trainer = tmp_path / "my<run>", Trainer()
    with wp.Publisher(url) as publisher:
        for step in (1, 2, 3, 2):
            metadata = {"reward": -step / 4, "eval": {"<b>": 1e-320}, "huge": 1e308, "note": "x"}
            publisher.publish(trainer.step(), step, metadata=metadata)
    wp.tag(url, "best", step=3)
    assert [version.epoch for version in wp.inspect(url).versions] == [0, 0, 0, 1]
    assert cli_json("status", url)["head"]["epoch"] == 1
    for command in ("inspect", "status"):
        assert "step 2, epoch 1" in cli(command, url).stdout
    with wp.Server(url) as server, urllib.request.urlopen(server.url) as reply:
        page = reply.read().decode()
    assert re.findall("<figcaption>(.*?)<", page)[:2] == ["eval/&#60;b&#62;", "reward"]
    for text in ("my&#60;run&#62;", "<td>best<td>3<td>3", "from step 3 to step 2", "2 e1: -0.5"):
        assert text in page
    assert str(tmp_path) not in page
