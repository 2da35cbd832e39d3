"""Keras on TensorFlow, with a stream of its own and one that torch published."""

import runpy
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import weightpulse as wp
from support.programs import ROOT


def build(outputs=3, dtype=None):
    layers = [
        keras.layers.Dense(16, dtype=dtype),
        keras.layers.BatchNormalization(dtype=dtype),
        keras.layers.Dense(outputs, dtype=dtype),
    ]
    return keras.Sequential([keras.Input((8,)), *layers])


def bits(variables):
    return [variable.numpy().tobytes() for variable in getattr(variables, "weights", variables)]


def fit(url):
    model, worker = build(), build()
    plain = [tf.Variable(np.zeros(v.shape, np.float32)) for v in model.weights]
    subscribers = [wp.keras.Subscriber(url, worker), wp.keras.Subscriber(url, plain)]
    assert subscribers[0].fetch() is None
    checked = []

    def check(batch, logs):
        worker.weights[-1].assign(worker.weights[-1] + 1)
        before = bits(worker)
        update = subscribers[0].fetch()
        assert bits(worker) == before != bits(model)
        update.commit()
        assert update.info.pause_seconds > 0
        assert update.info.repaired == bool(checked)
        subscribers[1].sync()
        checked.append(bits(worker) == bits(plain) == bits(model))

    model.compile("adam", "mse")
    callbacks = [
        wp.keras.PublishCallback(url),
        keras.callbacks.LambdaCallback(on_train_batch_end=check),
    ]
    model.fit(np.random.rand(128, 8), np.random.rand(128, 3), verbose=0, callbacks=callbacks)
    assert checked == [True] * 4
    assert subscribers[0].version.step == 4
    plain[0].assign(plain[0] + 1)
    subscribers[1].sync()
    assert bits(plain) == bits(model)
    for other, pattern in [
        (build(4), r"\[16, 4\]"),
        (build(dtype="bfloat16"), "bfloat16"),
        (plain[:2], "no variable"),
    ]:
        with pytest.raises(wp.SchemaMismatch, match=pattern):
            wp.keras.Subscriber(url, other)


def restore_later(url):
    model, worker = build(), build()
    model.compile("adam", "mse")
    first = model.get_weights()
    restore = keras.callbacks.LambdaCallback(on_train_end=lambda _: model.set_weights(first))
    callbacks = [wp.keras.PublishCallback(url), restore]
    model.fit(np.random.rand(32, 8), np.random.rand(32, 3), verbose=0, callbacks=callbacks)
    wp.keras.Subscriber(url, worker).sync()
    assert bits(worker) == [array.tobytes() for array in first]
    assert len(wp.inspect(url).versions) == 3


def read_torch(url, outputs):
    layer = keras.layers.Dense(5)
    layer.build((None, 7))
    variables = {"weight": layer.kernel, "bias": layer.bias}
    subscriber = wp.keras.Subscriber(
        url, variables, convert=lambda _, array: array.T.astype(np.float32)
    )
    for step, expected in enumerate(outputs):
        subscriber.sync(step=step)
        assert np.vstack([layer.kernel.numpy(), layer.bias.numpy()]).tobytes() == expected.tobytes()


def survive_a_failed_convert(url):
    variables, faults, publisher = (
        {"a": tf.Variable(0.0), "b": tf.Variable(0.0)},
        [],
        wp.Publisher(url),
    )
    subscriber = wp.keras.Subscriber(
        url, variables, convert=lambda _, array: faults.pop()() if faults else array
    )
    for step, method in enumerate([subscriber.sync, subscriber.fetch, subscriber.sync], 1):
        publisher.publish({"a": np.float32(step), "b": np.float32(1)}, step)
        faults.append(lambda: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            method()
        subscriber.fetch().commit()
        assert (subscriber.version.step, float(variables["a"])) == (step, step)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    assert keras.backend.backend() == "tensorflow"
    fit(folder / "keras")
    restore_later(folder / "restored")
    survive_a_failed_convert(folder / "faulty")
    read_torch(folder / "torch", np.load(folder / "expected.npy"))
    sys.argv[1:] = [str(folder / "example")]
    runpy.run_path(ROOT / "examples/keras_fit.py")
