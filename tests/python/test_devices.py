"""The code for GPU tensors. It runs on any GPU that is there, and always on the CPU."""

import pytest
import torch

import weightpulse as wp
from support.weights import Trainer, bits, blank
from weightpulse._devices import mirror, source, transfer
from weightpulse._tensors import borrowed, feeder, target

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


@pytest.fixture(params=DEVICES)
def device(request, monkeypatch):
    if request.param == "cpu":
        for module in (transfer, feeder, target):
            monkeypatch.setattr(module, "is_on_device", borrowed.has_memory)
    return request.param


def on(device, weights):
    return {name: tensor.to(device, copy=True) for name, tensor in weights.items()}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_cast_on_the_device_is_the_cast_of_the_core(device, dtype):
    high = torch.arange(-(2**15), 2**15, dtype=torch.int32) << 16
    low = torch.tensor(
        [0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF], dtype=torch.int32
    )
    weights = {
        "w": (high[:, None] | low).view(torch.float32),
        "kept": torch.randn(3),
        "empty": torch.zeros(0),
    }
    with wp.Publisher(f"memory://cast-{device}-{dtype}", dtype=dtype, keep="kept") as publisher:
        assert publisher.publish(on(device, weights), 0).digest == wp.digest(
            weights, dtype=dtype, keep="kept"
        )


@pytest.mark.parametrize("diff_on_device", [False, True])
def test_a_device_trainer_and_worker_stay_identical(device, diff_on_device, tmp_path, monkeypatch):
    moved = []
    monkeypatch.setattr(
        source, "download", lambda t: (moved.append(t.nbytes), transfer.download(t))[1]
    )
    trainer = Trainer()
    worker = on(device, blank(trainer.weights()) | {"counts": torch.zeros(99, dtype=torch.int64)})
    worker["head"] = worker["embed"]
    addresses = [tensor.data_ptr() for tensor in worker.values()]
    subscriber = wp.Subscriber(tmp_path, worker)
    publisher = wp.Publisher(tmp_path, dtype="bfloat16", diff_on_device=diff_on_device)
    counts = torch.zeros(99, dtype=torch.int64)
    for step in range(6):
        counts[step] = step << 40
        expected = trainer.step() | {"counts": counts, "head": trainer.weights()["embed"]}
        masters = on(device, trainer.master | {"counts": counts})
        masters["head"] = masters["embed"]
        if step == 3:
            with pytest.raises(wp.SchemaMismatch):
                publisher.publish(masters | {"extra": masters["norm"] + 1}, step)
        moved.clear()
        published = publisher.publish(masters, step)
        assert (sum(moved) < published.dense_bytes / 5) == (diff_on_device and step not in (0, 3))
        assert sum(moved) <= published.dense_bytes
        before = bits(on("cpu", worker))
        update = subscriber.fetch()
        assert bits(on("cpu", worker)) == before
        update.commit()
        assert bits(on("cpu", worker)) == bits(expected)
    assert [tensor.data_ptr() for tensor in worker.values()] == addresses
    worker["norm"][3] += 1
    assert subscriber.sync().repaired
    assert bits(on("cpu", worker)) == bits(expected)


def test_a_failed_scatter_leaves_no_version_until_the_next_fetch(device, tmp_path, monkeypatch):
    trainer, publisher = Trainer(), wp.Publisher(tmp_path)
    worker = on(device, trainer.weights())
    subscriber = wp.Subscriber(tmp_path, worker)
    publisher.publish(trainer.weights(), 0)
    subscriber.sync()
    publisher.publish(trainer.step(), 1)
    update = subscriber.fetch()
    with monkeypatch.context() as patch:
        patch.setattr(mirror, "bits_of", lambda _: (_ for _ in ()).throw(MemoryError))
        with pytest.raises(MemoryError):
            update.commit()
    assert subscriber.version is None
    subscriber.fetch().commit()
    assert subscriber.version.step == 1
    assert bits(on("cpu", worker)) == bits(trainer.weights())


def test_an_interrupt_between_mirror_and_device_leaves_no_version(device, tmp_path, monkeypatch):
    trainer = Trainer()
    wp.Publisher(tmp_path).publish(trainer.step(), 0)
    with torch.inference_mode():
        worker = on(device, blank(trainer.weights()))
        subscriber = wp.Subscriber(tmp_path, worker)
    update = subscriber.fetch()
    with monkeypatch.context() as patch:
        patch.setattr(mirror, "bits_of", lambda _: (_ for _ in ()).throw(KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            update.commit()
    assert subscriber.version is None
    subscriber.fetch().commit()
    assert bits(on("cpu", worker)) == bits(trainer.weights())


def test_apply_checks_views_of_one_buffer(device):
    old = {"a": torch.zeros(400), "b": torch.zeros(400)}
    new = {"a": old["a"].index_fill(0, torch.tensor([7]), -0.0), "b": torch.ones(400)}
    buffer = torch.zeros(900, device=device)
    with pytest.raises(wp.InvalidArgument, match="overlap"):
        wp.apply(wp.diff(old, new), {"a": buffer[:400], "b": buffer[399:799]})
    with pytest.raises(wp.InvalidArgument, match="not contiguous"):
        wp.apply(wp.diff(old, new), {"a": buffer[:800:2], "b": buffer[1:800:2]})
    views = {"a": buffer[1:401], "b": buffer[500:]}
    wp.apply(wp.diff(old, new), views)
    assert bits(on("cpu", views)) == bits(new)


def test_publish_waits_for_the_current_stream(device, tmp_path):
    module, weights = torch.get_device_module(device), on(device, {"w": torch.zeros(1 << 20)})
    module.synchronize()
    with module.stream(module.Stream()):
        if device == "cuda":
            torch.cuda._sleep(10**9)
        weights["w"] += 1
        published = wp.Publisher(tmp_path).publish(weights, 0)
    assert published.digest == wp.digest({"w": torch.ones(1 << 20)})
