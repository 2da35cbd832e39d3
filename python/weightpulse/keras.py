"""Keras 3 and TensorFlow.

Variables are a model, a list, or a mapping from names. In the first two they are named by position,
since the names that Keras makes up depend on what else the program has built.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np

from weightpulse import _core
from weightpulse._api import subscriber
from weightpulse._api.publisher import Published, Publisher
from weightpulse._api.store import Location
from weightpulse._api.subscriber import StreamUpdate as Update
from weightpulse._errors import InvalidArgument, SchemaMismatch
from weightpulse._subscribe.mirror import WeightsMirror
from weightpulse._tensors.borrowed import Borrowed, TensorSpec
from weightpulse._tensors.decoded import numpy_dtype, positions_and_values

__all__ = ["PublishCallback", "Subscriber", "Update", "weights_of"]


def _named(variables: Any) -> dict[str, Any]:
    if isinstance(variables, Mapping):
        return dict(variables)
    listed = list(getattr(variables, "weights", variables))
    if not listed:
        raise InvalidArgument("there are no variables; build the model first")
    return {f"weights.{position}": variable for position, variable in enumerate(listed)}


def _read(variable: Any) -> Any:
    return np.asarray(
        keras.ops.convert_to_numpy(variable)
        if isinstance(variable, keras.Variable)
        else variable.numpy()
    )


def weights_of(variables: Any) -> Iterator[tuple[str, Any]]:
    """Yield names and arrays, one at a time, for `Publisher.publish`."""
    for name, variable in _named(variables).items():
        yield name, _read(variable)


class PublishCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """Publishes when `fit` starts, every `every` steps, and at the end.

    `variables` defaults to the model. `options` go to the Publisher, and `published` is the result
    of the last step.
    """

    def __init__(
        self, url: Location, *, every: int = 1, variables: Any = None, **options: Any
    ) -> None:
        super().__init__()
        if every < 1:
            raise InvalidArgument(f"every must be at least 1, not {every}")
        self._publisher = Publisher(url, **options)
        self._every = every
        self._variables = variables
        self._batches = 0
        self.published: Published | None = None

    def on_train_begin(self, logs: object = None) -> None:
        if self.model.built:
            self._publish()

    def on_train_batch_end(self, batch: int, logs: object = None) -> None:
        self._batches += 1
        if self._batches % self._every == 0:
            self._publish()

    def on_train_end(self, logs: object = None) -> None:
        self._publish()
        self._publisher.flush()

    def _publish(self) -> None:
        model = self.model  # Under JAX, reading this brings the variables up to date.
        variables = model if self._variables is None else self._variables
        self.published = self._publisher.publish(
            weights_of(variables), int(_read(model.optimizer.iterations))
        )


def _end_with_publishing(callbacks: Any, logs: object = None) -> None:
    """Run PublishCallback last, since early stopping and weight averaging change the weights."""
    callbacks.callbacks.sort(key=lambda each: isinstance(each, PublishCallback))
    _STOCK_ON_TRAIN_END(callbacks, logs)


_STOCK_ON_TRAIN_END = keras.callbacks.CallbackList.on_train_end
keras.callbacks.CallbackList.on_train_end = _end_with_publishing


class Subscriber(subscriber.Subscriber):
    """Keeps variables in step with a stream, by patching a host copy and assigning from it.

    Args:
        convert: Given a name and the stream's array, returns the variable's: transposed, say, or
            widened. Nothing is cast unless this does it.
        options: As for weightpulse.Subscriber, whose methods this class has.

    Each fetch reads the variables, and its update repairs any that were altered.
    """

    def __init__(
        self,
        url: Location,
        variables: Any,
        *,
        convert: Callable[[str, Any], Any] | None = None,
        **options: Any,
    ) -> None:
        mirror = _VariableMirror(_named(variables), convert or (lambda _, array: array))
        super().__init__(url, mirror, transform=None, **options)


class _VariableMirror(WeightsMirror):
    """The core's Mirror, for variables."""

    def __init__(self, variables: dict[str, Any], convert: Callable[[str, Any], Any]) -> None:
        super().__init__({})
        self._variables = variables
        self._convert = convert
        self._copy: dict[str, Any] = {}

    def attach(self, tensors: list[dict[str, Any]], _views: bytes) -> list[TensorSpec]:
        copy = {
            each["name"]: np.zeros(each["shape"], numpy_dtype(each["dtype"])) for each in tensors
        }
        if copy.keys() != self._variables.keys():
            missing = sorted(copy.keys() - self._variables.keys())
            extra = sorted(self._variables.keys() - copy.keys())
            raise SchemaMismatch(
                f"the stream's tensors {missing[:5]} have no variable, "
                f"and the variables {extra[:5]} no tensor"
            )
        for name, array in copy.items():
            self._converted(name, array)
        described = Borrowed(copy, writable=True).tensors
        self._copy = copy
        return described

    def read_back(self) -> list[str]:
        return [
            name
            for name, variable in self._variables.items()
            if _read(variable).tobytes() != self._converted(name, self._copy[name]).tobytes()
        ]

    def stage(self, names: list[str], update: _core.Update | None) -> Callable[[], None]:
        arrays = {name: self._converted(name, self._updated(name, update)) for name in names}

        # The update writes to `self._copy`, so the default argument keeps that copy alive.
        def write(_copy: object = self._copy) -> None:
            for name, array in arrays.items():
                self._variables[name].assign(array)

        return write

    def _updated(self, name: str, update: _core.Update | None) -> Any:
        """Return the updated tensor as a new array, since TensorFlow may keep what it is given."""
        array = self._copy[name].copy()
        if update:
            positions, values = positions_and_values(update.changes(name), "numpy")
            array.reshape(-1)[... if positions is None else positions] = values.reshape(-1)
        return array

    def _converted(self, name: str, stored: Any) -> Any:
        array, variable = np.asarray(self._convert(name, stored)), self._variables[name]
        dtype, shape = getattr(variable.dtype, "name", variable.dtype), tuple(variable.shape)
        if (array.dtype.name, array.shape) != (dtype, shape):
            raise SchemaMismatch(
                f'tensor "{name}" is {array.dtype.name}{list(array.shape)}, '
                f"but its variable is {dtype}{list(shape)}; pass `convert` to change it"
            )
        return array
