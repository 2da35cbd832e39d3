import os
import signal
import subprocess
import sys
import threading

import pytest
import safetensors.torch
import torch

import weightpulse as wp
from support.programs import wait_for
from support.weights import Trainer, bits, blank


def reinterpretations():
    """Each changes what a dict holds in one way, and keeps all else that can be kept."""

    def replace(make):
        return lambda weights: weights.update(a=make(weights["a"]))

    def swap(weights):
        weights["a"], weights["b"] = weights["b"], weights["a"]

    def rename(weights):
        first, second = weights.pop("a"), weights.pop("b")
        weights.update(b=first, a=second)

    for library in ("torch", "numpy"):
        yield library, swap
        yield library, rename
        yield library, replace(lambda a: a.T)
        yield library, replace(lambda a: a + 1)
        yield library, lambda weights: weights.update(a=weights["b"])
    yield "torch", replace(torch.conj)
    yield "torch", replace(torch._neg_view)
    yield "torch", lambda weights: weights["a"].t_()
    yield "torch", lambda weights: setattr(weights["a"], "data", weights["a"] + 1)
    yield "numpy", replace(lambda a: a.view(a.dtype.newbyteorder()))


@pytest.mark.parametrize(("library", "change"), list(reinterpretations()))
def test_a_dict_that_is_published_again_is_read_as_it_is_now(library, change, tmp_path):
    weights = {name: torch.randn(9, 9, dtype=torch.complex64) for name in "ab"}
    if library == "numpy":
        weights = {name: tensor.numpy() for name, tensor in weights.items()}
    publisher = wp.Publisher(tmp_path)
    for step in range(7):
        if step == 4:
            change(weights)
        else:
            weights["a"][0, step] += 1
        assert publisher.publish(weights, step).digest == wp.digest(weights)


def test_a_dict_that_is_published_again_is_checked_again(tmp_path):
    weights, publisher = {"a": torch.randn(8, 8)}, wp.Publisher(tmp_path)
    for other in (weights["a"].view(torch.int32), weights["a"][:4]):
        for step in range(3):
            publisher.publish(weights, step)
        with pytest.raises(wp.SchemaMismatch):
            publisher.publish({"a": other}, 3)
    publisher.publish(weights, 4)
    weights["a"].untyped_storage().resize_(8)
    with pytest.raises(wp.InvalidArgument, match="shrunk"):
        publisher.publish(weights, 5)


@pytest.mark.parametrize("background", [False, True])
def test_the_source_is_free_the_moment_publish_returns(tmp_path, background):
    trainer = Trainer()
    with wp.Publisher(tmp_path, dtype="bfloat16", background=background) as publisher:
        for step in range(3):
            expected = trainer.step()
            master = {name: tensor.clone() for name, tensor in trainer.master.items()}
            publisher.publish(master, step=step)
            for tensor in master.values():
                tensor.zero_()
    held = blank(expected)
    wp.Subscriber(tmp_path, held).sync()
    assert bits(held) == bits(expected)


def test_weights_that_change_during_publish_give_an_error_or_a_sound_patch(tmp_path):
    weights = {"w": torch.randn(4_000_000).bfloat16()}
    held = blank(weights)
    stop = threading.Event()

    def disturb():
        while not stop.is_set():
            weights["w"].view(torch.int16)[::97] += 1

    with wp.Publisher(tmp_path) as publisher:
        publisher.publish(weights, step=0)
        subscriber = wp.Subscriber(tmp_path, held)
        thread = threading.Thread(target=disturb)
        thread.start()
        try:
            for step in range(1, 30):
                try:
                    digest = publisher.publish(weights, step=step).digest
                except wp.Conflict:
                    continue
                subscriber.sync()
                assert wp.digest(held) == digest
        finally:
            stop.set()
            thread.join()
        publisher.publish(weights, step=30)
    subscriber.sync()
    assert bits(held) == bits(weights)


def test_the_hook_runs_once_for_each_version_or_repair(tmp_path, caplog):
    trainer, calls = Trainer(), []
    held = blank(trainer.weights())
    subscriber = wp.Subscriber(
        tmp_path, held, after_commit=lambda u: calls.append((u.version.step, u.changed_tensors))
    )
    with wp.Publisher(tmp_path) as publisher:
        weights = trainer.weights()
        publisher.publish(weights, step=5)
        subscriber.sync()
        subscriber.sync()
        weights["norm"][0] = 3
        publisher.publish(weights, step=6)
    update = subscriber.fetch()
    update.commit()
    update.commit()
    assert calls == [(5, sorted(held)), (6, ["norm"])]
    held["embed"][0, 0] = 9
    assert subscriber.sync().repaired
    assert (len(calls), bits(held)) == (3, bits(weights))
    assert "repairing" in caplog.text


def test_a_hook_that_fails_is_called_again(tmp_path):
    weights, calls = Trainer().weights(), []
    wp.Publisher(tmp_path).publish(weights, 0)
    subscriber = wp.Subscriber(
        tmp_path, blank(weights), after_commit=lambda _: 1 / (calls.append(0) or len(calls) - 1)
    )
    with pytest.raises(ZeroDivisionError):
        subscriber.sync()
    subscriber.sync()
    subscriber.sync()
    assert len(calls) == 2


def test_waiting_frees_the_gil_and_heeds_ctrl_c(tmp_path):
    weights = Trainer().weights()
    subscriber = wp.Subscriber(tmp_path, blank(weights))
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        subscriber.fetch(timeout=60)
    threading.Timer(0.1, lambda: wp.Publisher(tmp_path).publish(weights, step=4)).start()
    assert subscriber.sync(timeout=60).version.step == 4


def test_a_fork_fails_promptly_and_exit_flushes(tmp_path):
    code = """if True:
        import os, sys, numpy, weightpulse
        weights = {"w": numpy.ones(3_000_000, "f4")}
        publisher = weightpulse.Publisher(sys.argv[1], background=True)
        publisher.publish(weights, step=0)
        if os.fork() == 0:
            try:
                publisher.publish(weights, step=1)
            except weightpulse.InvalidArgument as error:
                print(error, len(weightpulse.digest(weights)))
            sys.exit()
        assert os.wait()[1] == 0
        publisher.publish(weights, step=2)
    """
    output = subprocess.check_output([sys.executable, "-c", code, tmp_path], text=True, timeout=60)
    assert output.endswith("after a fork; create one in this process 64\n")
    assert [version.step for version in wp.inspect(tmp_path).versions] == [0, 2]


def test_bad_settings_are_refused(tmp_path):
    with pytest.raises(TypeError, match="secrte"):
        wp.Publisher(tmp_path, secrte="run.secret")
    with pytest.raises(wp.InvalidArgument, match="threads cannot be -1"):
        wp.Publisher(tmp_path, threads=-1)
    with pytest.raises(wp.InvalidArgument, match='scheme "gs"'):
        wp.Publisher("gs://bucket/run")
    with wp.Publisher(tmp_path) as publisher:
        pass
    with pytest.raises(wp.InvalidArgument, match="closed"):
        publisher.publish({}, step=0)


def test_folders_keys_merge_and_prune_from_python(tmp_path):
    wp.keygen(tmp_path / "run")
    writer = {"sign_key": tmp_path / "run.key", "secret": tmp_path / "run.secret"}
    reader = {"trust": tmp_path / "run.pub", "secret": tmp_path / "run.secret"}
    url, trainer, stop, seen = tmp_path / "stream", Trainer(), threading.Event(), []
    threads = [
        threading.Thread(
            target=wp.follow,
            args=(url, tmp_path / "live"),
            kwargs={"after_sync": seen.append, "stop": stop, **reader},
        ),
        threading.Thread(
            target=wp.merge_forever, args=(url,), kwargs={"spans": [4], "stop": stop, **writer}
        ),
    ]
    for thread in threads:
        thread.start()
    try:
        for step in range(5):
            safetensors.torch.save_file(trainer.step(), tmp_path / "step.safetensors")
            wp.publish(tmp_path / "step.safetensors", url, step, **writer)
        wait_for(lambda: seen and seen[-1].version.step == 4)
        wait_for(
            lambda: (1, 5) in [(link.start, link.end) for link in wp.inspect(url, **reader).links]
        )
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    assert wp.digest(tmp_path / "live") == wp.digest(trainer.weights())

    assert [link.start for link in wp.merge(url, anchor=True, **writer)] == [0]
    assert wp.prune(url, wp.Retention(1, 1, 0), **writer).oldest == 5
    info = wp.verify(url, **reader)
    assert (len(info.versions), info.is_signed, info.is_encrypted) == (1, True, True)
    assert wp.sync(url, tmp_path / "fresh", **reader).from_anchor


def test_a_tensor_that_leaves_the_dict_during_a_publish_stays_alive(tmp_path):
    weights, is_armed = {"w": torch.ones(16 << 20)}, []
    expected = wp.digest(weights)

    def replace_it(*_):
        if is_armed:
            weights["w"] = torch.zeros(1)

    publisher = wp.Publisher(tmp_path, progress=replace_it, threads=1)
    for step in range(2):
        publisher.publish(weights, step)
    is_armed.append(True)
    assert (publisher.publish(weights, 2).digest, len(weights["w"])) == (expected, 1)
