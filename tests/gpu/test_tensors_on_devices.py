"""Tensors on a GPU, through the backend and by the portable path."""

import dataclasses
import gc
import pickle
import weakref
from unittest import mock

import pytest
import torch

import weightpulse as wp
from support.devices import HAS_GPU
from support.weights import Trainer, bits, blank
from weightpulse._devices.portable import PortableDevice

DTYPES = [
    *(torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.complex64),
    *(torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2),
    *(torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8, torch.uint32),
]
counted = pytest.mark.skipif(HAS_GPU, reason="only the stand-in counts bytes and allocations")


@pytest.mark.parametrize("codec", ["relative", "absolute"])
@pytest.mark.parametrize("density", [0.005, 0.1, 0.9])
def test_patches_are_those_of_the_cpu(device, codec, density):
    torch.manual_seed(0)
    raw = torch.randint(256, (9, 8 * 1031), dtype=torch.uint8)
    raws = [raw, raw + (torch.rand(raw.shape) < density / 2)]
    old, new = ({str(d): each.clone().view(d) for d in DTYPES} for each in raws)
    held, fresh = ({str(dtype): device.put(each).view(dtype) for dtype in DTYPES} for each in raws)
    patch = wp.diff(old, new, codec)
    assert bytes(wp.diff(held, fresh, codec)) == bytes(patch)
    assert bytes(wp.anchor(fresh)) == bytes(wp.anchor(new))
    update = wp.prepare(patch, held)
    assert wp.digest(held) == patch.base
    update.commit()
    assert bits(held) == bits(new)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_cast_on_the_device_is_the_cast_of_the_core(device, dtype, tmp_path):
    high = torch.arange(-(2**15), 2**15, dtype=torch.int32) << 16
    low = torch.tensor(
        [0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF], dtype=torch.int32
    )
    weights = {
        "w": (high[:, None] | low).view(torch.float32),
        "kept": torch.randn(3),
        "empty": torch.zeros(0),
    }
    with wp.Publisher(tmp_path, dtype=dtype, keep="kept") as publisher:
        assert publisher.publish(device.on(weights), 0).digest == wp.digest(
            weights, dtype=dtype, keep="kept"
        )


@pytest.mark.parametrize("diff_on_device", [False, True])
def test_a_trainer_and_a_worker_stay_identical(device, diff_on_device, tmp_path):
    trainer, counts = Trainer(), torch.zeros(99, dtype=torch.int64)
    worker = device.on(blank(trainer.weights() | {"counts": counts}))
    worker["head"] = worker["embed"]
    worker["norm"] = torch.ones(256, dtype=torch.bfloat16)  # On the host.
    subscriber = wp.Subscriber(tmp_path, worker)
    publisher = wp.Publisher(tmp_path, dtype="bfloat16", diff_on_device=diff_on_device)
    for step in range(7):
        counts[step] = step << 40
        expected = trainer.step() | {"counts": counts, "head": trainer.weights()["embed"]}
        masters = device.on(trainer.master | {"counts": counts})
        masters["head"] = masters["embed"]
        if step == 3:
            with pytest.raises(wp.SchemaMismatch):
                publisher.publish(masters | {"extra": masters["norm"] + 1}, step)
        if step == 4:
            masters["layer.weight"] = device.put(trainer.master["layer.weight"].T.contiguous()).T
        publisher.publish(iter(masters.items()) if step == 5 else masters, step)
        before = bits(worker)
        update = subscriber.fetch()
        assert bits(worker) == before
        update.commit()
        assert bits(worker) == bits(expected)

    # There is no copy to go by, so even a routine step finds damage.
    worker["layer.weight"][3, 3] += 1
    publisher.publish(masters | {"counts": device.put(counts + 1)}, 7)
    update = subscriber.fetch()
    assert update.info.repaired
    update.commit()
    assert bits(worker) == bits(expected | {"counts": counts + 1})


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
def test_tensors_that_are_not_contiguous_are_published_with_no_copy(device, dtype, tmp_path):
    weights = {str(n): device.put(torch.randn(30, 40)).T for n in range(3)}
    weights["twin"] = weights["0"]
    weights["gaps"] = device.put(torch.randn(1100, 2, 1001))[:, 1]
    weights["repeats"] = device.put(torch.randn(1, 5)).expand(3, 5)
    with wp.Publisher(tmp_path, dtype=dtype) as publisher:
        for step in range(3):
            for name in ("1", "gaps"):
                weights[name][step] += 1
            near = {n: torch.empty(t.shape).copy_(t) for n, t in weights.items()}
            with mock.patch.object(torch.Tensor, "contiguous", side_effect=AssertionError):
                assert publisher.publish(weights, step).digest == wp.digest(near, dtype=dtype)
    assert wp.verify(tmp_path).versions[-1].digest == wp.digest(near, dtype=dtype)


def test_a_module_is_followed_when_it_moves_and_is_not_kept_alive(device, tmp_path):
    def make():
        return torch.nn.Sequential(torch.nn.Linear(64, 300), torch.nn.LayerNorm(300)).bfloat16()

    trained, served = device.adopt(make()), make()
    publisher, subscriber = wp.Publisher(tmp_path), wp.Subscriber(tmp_path, served)
    for step in range(5):
        trained[0].weight.data[step] += 1
        if step == 2:
            device.adopt(served)
            device.adopt(trained)
        publisher.publish(trained, step)
        subscriber.fetch().commit()
        assert bits(served.state_dict()) == bits(trained.state_dict())
    weight = weakref.ref(trained[0].weight)
    del trained
    gc.collect()
    assert weight() is None


@pytest.mark.parametrize("failure", [MemoryError, KeyboardInterrupt])
@pytest.mark.parametrize("device", ["portable"], indirect=True)
def test_a_failed_write_leaves_no_version_until_the_next_fetch(
    device, failure, tmp_path, monkeypatch
):
    def fail(*_):
        raise failure

    trainer, publisher = Trainer(), wp.Publisher(tmp_path)
    with torch.inference_mode():
        worker = device.on(blank(trainer.weights()))
        subscriber = wp.Subscriber(tmp_path, worker)
    for step, method in enumerate(["write", "scatter"]):
        publisher.publish(trainer.step(), step)
        update = subscriber.fetch()
        with monkeypatch.context() as patch:
            patch.setattr(PortableDevice, method, fail)
            with pytest.raises(failure):
                update.commit()
        assert subscriber.version is None
        subscriber.fetch().commit()
        assert subscriber.version.step == step
        assert bits(worker) == bits(trainer.weights())


def test_apply_checks_views_of_one_buffer(device):
    old = {"a": torch.zeros(400), "b": torch.zeros(400)}
    new = {"a": old["a"].index_fill(0, torch.tensor([7]), -0.0), "b": torch.ones(400)}
    buffer = device.put(torch.zeros(900))
    with pytest.raises(wp.InvalidArgument, match="overlap"):
        wp.apply(wp.diff(old, new), {"a": buffer[:400], "b": buffer[399:799]})
    with pytest.raises(wp.InvalidArgument, match="not contiguous"):
        wp.apply(wp.diff(old, new), {"a": buffer[:800:2], "b": buffer[1:800:2]})
    views = {"a": buffer[1:401], "b": buffer[500:]}
    wp.apply(wp.diff(old, new), views)
    assert bits(views) == bits(new)


def test_work_follows_what_is_on_the_current_stream(gpu, tmp_path):
    trained, served = (gpu.adopt(torch.nn.Embedding(1000, 64).requires_grad_(False)) for _ in "ab")
    publisher, subscriber = wp.Publisher(tmp_path), wp.Subscriber(tmp_path, served)
    for step in range(3):
        expected = {"weight": trained.weight.clone().cpu()}
        expected["weight"][step] = 7
        with gpu.late_on_another_stream(lambda: trained.weight[step].fill_(7)):  # noqa: B023
            assert publisher.publish(trained, step).digest == wp.digest(expected)
        update = subscriber.fetch()
        before, seen = bits(served.state_dict()), []
        with gpu.late_on_another_stream(lambda: seen.append(served.weight.clone())):  # noqa: B023
            update.commit()
        assert bits({"weight": seen[0]}) == before
        assert bits(served.state_dict()) == bits(expected)


@pytest.mark.parametrize("diff_on_device", [False, True])
def test_the_size_of_a_step_fills_in_when_it_is_read(gpu, diff_on_device, tmp_path):
    trainer = Trainer()
    worker = gpu.on(blank(trainer.weights()))
    subscriber, steps, sizes = wp.Subscriber(tmp_path, worker), [], []
    with wp.Publisher(tmp_path, background=True, diff_on_device=diff_on_device) as publisher:
        for step in range(4):
            steps.append(publisher.publish(gpu.on(trainer.step()), step))
            early = steps[-1].bytes if step % 2 else None
            sizes.append(subscriber.sync(60, sequence=step + 1).bytes)
            assert early in (None, sizes[-1])
            assert bits(worker) == bits(trainer.weights())
    assert [dataclasses.asdict(each)["bytes"] for each in steps] == sizes
    assert pickle.loads(pickle.dumps(steps)) == steps
    assert dataclasses.replace(steps[0], step=9).bytes == sizes[0]


def test_the_profiler_counts_the_same(device):
    trainer, profilers = Trainer(), [wp.Profiler(dtype="bfloat16") for _ in range(2)]
    for step in range(3):
        trainer.step()
        profilers[0].add(trainer.master, step)
        profilers[1].add(device.on(trainer.master), step)
    assert str(profilers[0].profile()) == str(profilers[1].profile())


@counted
@pytest.mark.parametrize("codec", ["relative", "absolute"])
def test_a_routine_step_moves_at_most_12_bytes_for_a_change(gpu, codec, tmp_path):
    trainer = Trainer(rows=4096)
    worker = gpu.on(trainer.weights())
    publisher = wp.Publisher(tmp_path, dtype="bfloat16", codec=codec, diff_on_device=True)
    subscriber = wp.Subscriber(tmp_path, worker)
    for step in range(2):
        trainer.step()
        masters = gpu.on(trainer.master)
        before = gpu.counters.to_gpu + gpu.counters.to_host
        changed = publisher.publish(masters, step).changed
        subscriber.fetch().commit()
        moved = gpu.counters.to_gpu + gpu.counters.to_host - before
    assert bits(worker) == bits(trainer.weights())
    # That is both ends together. There are five cells.
    assert 20_000 < changed <= moved <= 12 * changed + 5 * 2048


@counted
def test_a_full_gpu_is_an_error_that_changes_nothing_unless_torch_can_make_room(gpu, monkeypatch):
    trainer = Trainer()
    old, worker = trainer.weights(), gpu.on(trainer.weights())
    patch = wp.diff(old, trainer.step())
    wp.digest(worker)
    gpu.counters.failing = gpu.counters.allocations + 1
    with pytest.raises(wp.IoError, match="out of memory"):
        wp.apply(patch, worker)
    assert bits(worker) == bits(old)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: setattr(gpu.counters, "failing", 0))
    wp.apply(patch, worker)
    assert bits(worker) == bits(trainer.weights())


@pytest.mark.skipif(not HAS_GPU, reason="the C++ tests do this on the stand-in")
@pytest.mark.parametrize("codec", ["relative", "absolute"])
def test_positions_beyond_32_bits(codec):
    size = 2**32 + 1000
    old = {"w": torch.zeros(size, dtype=torch.bfloat16, device="cuda")}
    new = {"w": old["w"].clone()}
    for position in (0, 2**31 - 1, 2**31, 2**32, size - 1):
        new["w"][position] = 1
    patch = wp.diff(old, new, codec)
    assert (patch.changed, patch.target) == (5, wp.digest({"w": new["w"].cpu()}))
    wp.apply(patch, old)
    assert torch.equal(old["w"].view(torch.int16), new["w"].view(torch.int16))
