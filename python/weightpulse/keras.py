"""Keras 3 and TensorFlow.

Variables are a model, a list, or a mapping from names. In the first two they are named by position,
since the names that Keras makes up depend on what else the program has built.
"""

import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np

from weightpulse import _subscriber
from weightpulse._decoded import numpy_dtype
from weightpulse._errors import Conflict, InvalidArgument, NotFound, SchemaMismatch
from weightpulse._publisher import Published, Publisher
from weightpulse._store import Location
from weightpulse._stream import Version, inspect
from weightpulse._subscriber import Synced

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

    `variables` defaults to the model. `options` go to the Publisher, and `published` tells what the
    last step came to.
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
        # Early stopping and weight averaging both change the weights after the last batch.
        self._publish()
        self._publisher.flush()

    def _publish(self) -> None:
        model = self.model  # Under JAX, reading this brings the variables up to date.
        variables = model if self._variables is None else self._variables
        self.published = self._publisher.publish(
            weights_of(variables), int(_read(model.optimizer.iterations))
        )


class Update:
    """A version that is downloaded, verified and converted, but not yet assigned."""

    def __init__(self, info: Synced, commit: Callable[[], None]) -> None:
        self.info = info
        self.version = info.version
        self.commit = commit


class Subscriber:
    """Keeps variables in step with a stream. It patches a copy on the host, and assigns from that.

    Args:
        convert: Given a name and the stream's array, returns the variable's: transposed, say, or
            widened. Nothing is cast unless this does it.
        options: The keys, `stream_id` and `threads` of weightpulse.Subscriber, and its `max_age`.

    `fetch` goes by the copy. Only `sync` reads the variables, and so repairs any that were altered.
    """

    def __init__(
        self,
        url: Location,
        variables: Any,
        *,
        convert: Callable[[str, Any], Any] | None = None,
        **options: Any,
    ) -> None:
        self._url = url
        self._variables = _named(variables)
        self._convert = convert or (lambda _, array: array)
        self._options = options
        self._copy: dict[str, Any] = {}
        self._inner: _subscriber.Subscriber | None = None
        self._behind = set(self._variables)
        self._newest: Update | None = None
        self._held: Synced | None = None  # What the copy holds.
        self._version: Version | None = None
        self._attach(0)

    @property
    def version(self) -> Version | None:
        """What was last assigned in full."""
        return self._version

    def fetch(self, timeout: float = 0) -> Update | None:
        """Wait up to `timeout` for a newer version and prepare it. The variables stay in use."""
        inner = self._attach(timeout)
        is_ahead = self._held is not None and self._held.version != self._version
        if inner and (update := inner.fetch(0 if is_ahead else timeout)):
            self._behind.update(update.changed_tensors)
            self._held = update.info
            update.commit()
        elif not is_ahead:
            return None
        return self._stage(self._held) if self._held else None

    def sync(self, timeout: float = 0, *, step: int | None = None) -> Synced:
        """Bring the variables to the newest version, or to `step`, checking their real bits."""
        inner = self._attach(timeout)
        if not inner:
            raise NotFound(f"nothing has been published to {self._url}")
        self._behind, self._newest = set(self._variables), None
        info = self._held = inner.sync(step=step)
        self._behind = {
            name
            for name, variable in self._variables.items()
            if _read(variable).tobytes() != self._converted(name).tobytes()
        }
        self._stage(info).commit()
        return info

    def _attach(self, timeout: float) -> _subscriber.Subscriber | None:
        keys = {name: value for name, value in self._options.items() if name != "max_age"}
        deadline = time.monotonic() + timeout
        while not self._inner:
            try:
                tensors = inspect(self._url, **keys).tensors
            except NotFound:
                if time.monotonic() >= deadline:
                    return None
                time.sleep(0.1)
                continue
            self._copy = {
                each.name: np.zeros(each.shape, numpy_dtype(each.dtype)) for each in tensors
            }
            if self._copy.keys() != self._variables.keys():
                missing, extra = (
                    sorted(self._copy.keys() - self._variables.keys()),
                    sorted(self._variables.keys() - self._copy.keys()),
                )
                raise SchemaMismatch(
                    f"the stream's tensors {missing[:5]} have no variable, "
                    f"and the variables {extra[:5]} no tensor"
                )
            for name in self._variables:
                self._converted(name)
            self._inner = _subscriber.Subscriber(self._url, self._copy, **self._options)
        return self._inner

    def _converted(self, name: str) -> Any:
        array, variable = np.asarray(self._convert(name, self._copy[name])), self._variables[name]
        dtype, shape = getattr(variable.dtype, "name", variable.dtype), tuple(variable.shape)
        if (array.dtype.name, array.shape) != (dtype, shape):
            raise SchemaMismatch(
                f'tensor "{name}" is {array.dtype.name}{list(array.shape)}, '
                f"but its variable is {dtype}{list(shape)}; pass `convert` to change it"
            )
        return array

    def _stage(self, info: Synced) -> Update:
        self._newest = None
        # TensorFlow may keep the array that it is given, and ours changes with the next version.
        arrays = {name: self._converted(name).copy() for name in self._behind}

        def commit() -> None:
            if self._newest is not update:
                if self._version == info.version:
                    return
                raise Conflict(f"version {info.version.sequence} is stale; commit the last update")
            self._version = None
            for name, array in arrays.items():
                self._variables[name].assign(array)
            self._version, self._behind, self._newest = info.version, set(), None

        update = self._newest = Update(info, commit)
        return update
