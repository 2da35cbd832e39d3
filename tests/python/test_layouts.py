"""Weights that are not laid out as the stream is: engines, hooks and iterators."""

import numpy as np
import pytest
import torch

import weightpulse as wp
from support.weights import Trainer, bits, blank


@pytest.mark.parametrize(("codec", "verified"), [("relative", "digest"), ("absolute", "patches")])
def test_an_engine_reads_positions_and_values(tmp_path, codec, verified):
    trainer, publisher = Trainer(), wp.Publisher(tmp_path / "run", codec=codec)
    names = {"embed": "wte", "layer.weight": "h.0"}
    host_copy = tmp_path / "copy" if codec == "relative" else None
    subscriber = wp.EngineSubscriber(tmp_path / "run", host_copy=host_copy, rename=names.get)
    engine = {}
    publisher.publish(trainer.step(), 0)
    first = subscriber.fetch()
    assert first.is_complete
    first.commit(lambda: engine.update(first.tensors()))
    publisher.publish(trainer.step(), 1)
    update = subscriber.fetch()
    assert (update.changed_tensors, update.verified) == (["wte", "h.0"], verified)

    def write():
        for change in update.changes():
            assert change.shape == (64, 256)
            assert change.positions.diff().min() > 0
            engine[change.name].view(-1)[change.positions] = change.values

    update.commit(write)
    assert subscriber.version.step == 1
    assert bits(engine) == bits({names[name]: trainer.weights()[name] for name in names})
    with pytest.raises(ZeroDivisionError):
        subscriber.fetch(complete=True).commit(lambda: 1 / 0)
    assert subscriber.version is None
    with pytest.raises(wp.InvalidArgument, match="same name"):
        wp.EngineSubscriber(tmp_path / "run", host_copy=host_copy, rename=lambda _: "x").fetch()


def test_reading_back_catches_an_expert_that_landed_in_the_wrong_place(tmp_path):
    weights = {f"experts.{number}": torch.randn(8) for number in range(2)}
    wp.Publisher(tmp_path, codec="absolute").publish(weights, 0)
    subscriber, fused = wp.EngineSubscriber(tmp_path), torch.zeros(3, 8)

    def write(update, shift):
        for number, (_, tensor) in enumerate(update.tensors()):
            fused.view(-1)[number * (8 + shift) :][:8] = tensor
        for number, name in enumerate(update.changed_tensors):
            update.check(name, fused[number])

    update = subscriber.fetch()
    with pytest.raises(wp.BaseMismatch, match=r"experts\.1"):
        update.commit(lambda: write(update, 1))
    assert subscriber.version is None
    update = subscriber.fetch()
    update.commit(lambda: write(update, 0))
    assert subscriber.version == update.version


@pytest.mark.parametrize("framework", ["torch", "numpy"])
def test_an_engine_gets_every_dtype(tmp_path, framework):
    dtypes = [torch.bool, torch.bfloat16, torch.float8_e4m3fn, torch.int64, torch.float4_e2m1fn_x2]
    weights = {str(dtype): torch.ones(2, 8, dtype=torch.uint8).view(dtype) for dtype in dtypes}
    weights |= {"scalar": torch.tensor(1.0), "empty": torch.zeros(0, 3)}
    wp.Publisher(tmp_path, codec="absolute").publish(weights, 0)
    tensors = dict(wp.EngineSubscriber(tmp_path, framework=framework).fetch().tensors())
    assert {name: tuple(t.shape) for name, t in tensors.items()} == {
        name: t.shape for name, t in weights.items()
    }
    for each in (tensors, weights) if framework == "numpy" else ():
        del each["torch.float4_e2m1fn_x2"]  # NumPy has no packed dtype.
    assert wp.digest(tensors) == wp.digest(weights)


def split_qkv(name, tensor):
    name = name.removeprefix("module.")
    if not name.startswith("qkv"):
        return {name: tensor}
    return {
        name.replace("qkv", part): rows for part, rows in zip("qkv", tensor.chunk(3), strict=True)
    }


def test_a_transform_maps_a_prefix_and_a_fused_weight_at_either_end(tmp_path):
    trainer = {
        "module.qkv.weight": torch.randn(12, 4),
        "module.qkv.bias": torch.randn(12),
        "module.norm": torch.randn(4),
    }
    publisher = wp.Publisher(tmp_path, transform=split_qkv)
    publisher.publish(trainer, 0)
    assert [each.name for each in wp.inspect(tmp_path).tensors][:3] == [
        "k.bias",
        "k.weight",
        "norm",
    ]
    worker = blank(trainer)
    with pytest.raises(wp.SchemaMismatch, match=r'(?s)"k\.bias".*"module\.norm"'):
        wp.Subscriber(tmp_path, worker)
    subscriber = wp.Subscriber(tmp_path, worker, transform=split_qkv)
    for step in (1, 2):
        trainer["module.qkv.bias"][5 * step] += 1
        publisher.publish(trainer, step)
        subscriber.sync()
        assert bits(worker) == bits(trainer)
    with pytest.raises(wp.InvalidArgument, match="as a copy"):
        wp.Subscriber(tmp_path, worker, transform=lambda name, t: split_qkv(name, t.clone()))
    with pytest.raises(wp.InvalidArgument, match="twice"):
        wp.Subscriber(tmp_path, worker, transform=lambda _, t: {"same": t})


def test_an_iterator_may_reuse_its_buffer_and_is_drained_after_a_fault(tmp_path):
    buffer, given = np.zeros(1000, np.float32), []

    def tensors(names):
        for name in names:
            buffer[:] = len(given)
            given.append(name)
            yield name, buffer

    publisher, worker = wp.Publisher(tmp_path), {name: buffer.copy() for name in "abc"}
    publisher.publish(tensors("abc"), 0)
    with pytest.raises(wp.SchemaMismatch, match='"x"'):
        publisher.publish(tensors("xbc"), 1)
    assert "".join(given) == "abcxbc"
    publisher.publish(tensors("cba"), 2)
    assert wp.Subscriber(tmp_path, worker).sync().version.sequence == 2
    assert [set(worker[name]) for name in "cba"] == [{6}, {7}, {8}]
    for wrong, pattern in [(torch.nn.Sequential(), "state_dict"), ([buffer], "pairs"), (3, "int")]:
        with pytest.raises(wp.InvalidArgument, match=pattern):
            publisher.publish(wrong, 3)
