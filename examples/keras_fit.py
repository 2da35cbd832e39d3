"""A Keras model that publishes as it fits, and a second one that follows it.

python examples/keras_fit.py /tmp/keras-run
"""

import sys
from typing import Any

import keras
import numpy as np

import weightpulse


def build() -> Any:
    return keras.Sequential(
        [keras.Input((500,)), keras.layers.Dense(500, "relu"), keras.layers.Dense(500)]
    )


url = sys.argv[1]
keras.utils.set_random_seed(0)
model, worker = build(), build()
model.compile(keras.optimizers.Adam(1e-4), "mse")
batch = np.random.default_rng(0).normal(size=(640, 500))
model.fit(batch, batch, verbose=0, callbacks=[weightpulse.keras.PublishCallback(url)])

weightpulse.keras.Subscriber(url, worker).sync()
pairs = zip(model.get_weights(), worker.get_weights(), strict=True)
print("identical:", all(a.tobytes() == b.tobytes() for a, b in pairs))
stream = weightpulse.inspect(url)
sizes = [link.bytes for link in stream.links if link.start][:-1]
print(f"{sum(sizes) // len(sizes)} bytes a step in place of {stream.dense_bytes}")
