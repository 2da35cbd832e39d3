"""How sparse a run's updates are."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from weightpulse import _core
from weightpulse._api.patch import StrPath, cast_of
from weightpulse._api.store import Location, native_store
from weightpulse._api.stream import StreamOptions, execution_of, stream_options
from weightpulse._errors import InvalidArgument
from weightpulse._publish.batches import whole_step
from weightpulse._publish.plan import Recipe, first_plan, plan_step, settings_for
from weightpulse._tensors.borrowed import Borrowed, Model
from weightpulse._tensors.order import natural_key

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Profile:
    """Exact counts of what changed. `str(profile)` is a summary with a verdict."""

    def __init__(self, native: _core.Profile) -> None:
        self._native = native

    def to_dict(self) -> dict[str, Any]:
        """Return every figure, as `weightpulse profile --json` prints them."""
        return dict(json.loads(self._native.json()))

    def write_html(self, path: StrPath) -> None:
        """Write one self-contained page with charts."""
        self._native.write_html(path)

    def __str__(self) -> str:
        return self._native.text()


class Profiler:
    """Profiles a live run, holding one snapshot and the changes of the last `max_gap` steps.

    Args:
        dtype: Views float32 tensors as "bfloat16" or "float16", except those that match `keep`.
        quantize: Views the weights as a Publisher would with this recipe.
        max_gap: Compares weights up to this many steps apart: 1 to 32.
        learning_rate: Reports the weights too large to show an update of this size.
        step_time: With `utilisation`, the seconds of a step for which to size the network link.
    """

    def __init__(
        self,
        *,
        dtype: object = None,
        keep: str | Iterable[str] = (),
        quantize: Recipe | None = None,
        max_gap: int = 32,
        learning_rate: float = 1e-6,
        step_time: float = 50,
        utilisation: float = 0.9,
        threads: int | None = None,
    ) -> None:
        self._plan = first_plan(settings_for(cast_of(dtype, keep), quantize))
        self._start: Callable[[_core.Cast], _core.Profiler] = lambda cast: _core.Profiler(
            _options(cast, max_gap, learning_rate, step_time, utilisation, {"threads": threads})
        )
        self._native = self._start(self._plan.cast)

    def add(self, weights: Model, step: int, *, gradient_density: float | None = None) -> None:
        """Take the weights of the next step: a mapping, or a module as it would be published."""
        self._add(weights, f"step {step}", gradient_density)

    def profile(self) -> Profile:
        """Report on the steps so far."""
        return Profile(self._native.profile())

    def _add(self, weights: Model, label: str, gradient_density: float | None = None) -> None:
        plan, tensors = plan_step(weights, self._plan)
        borrowed = Borrowed(whole_step(plan, tensors), writable=False)
        if plan.is_first:
            self._native = self._start(plan.cast)  # A module may keep more in float32.
        self._native.add(borrowed.tensors, label, gradient_density)
        self._plan = dataclasses.replace(plan, is_first=False)


def _options(
    cast: _core.Cast,
    max_gap: int,
    learning_rate: float,
    step_time: float,
    utilisation: float,
    options: StreamOptions,
) -> _core.ProfileOptions:
    return _core.ProfileOptions(
        cast=cast,
        max_gap=max_gap,
        learning_rate=learning_rate,
        step_time=step_time,
        utilisation=utilisation,
        execution=execution_of(options),
    )


def profile(
    source: Sequence[StrPath] | Location,
    *,
    dtype: object = None,
    keep: str | Iterable[str] = (),
    quantize: Recipe | None = None,
    max_gap: int = 32,
    learning_rate: float = 1e-6,
    step_time: float = 50,
    utilisation: float = 0.9,
    versions: Sequence[int | str] | None = None,
    **options: Unpack[StreamOptions],
) -> Profile:
    """Profile a list of checkpoints, in natural order, or a stream. See `Profiler` for the rest.

    Of a stream, `versions` picks some by step or tag.
    """
    stream, threads = stream_options(options), options.get("threads")
    settings = _options(
        cast_of(dtype, keep), max_gap, learning_rate, step_time, utilisation, options
    )
    if not isinstance(source, Sequence) or isinstance(source, str):
        if quantize is not None:
            raise InvalidArgument("a stream is profiled as it was published, so it takes no recipe")
        if versions is not None:
            chosen = [
                _core.VersionSelector(tag=each)
                if isinstance(each, str)
                else _core.VersionSelector(step=each)
                for each in versions
            ]
            return Profile(_core.profile_versions(native_store(source), chosen, settings, stream))
        return Profile(_core.profile_stream(native_store(source), settings, stream))
    if versions is not None:
        raise InvalidArgument("versions are those of a stream, but these are checkpoints")
    if quantize is None:
        return Profile(_core.profile(source, settings))
    profiler = Profiler(
        dtype=dtype,
        keep=keep,
        quantize=quantize,
        max_gap=max_gap,
        learning_rate=learning_rate,
        step_time=step_time,
        utilisation=utilisation,
        threads=threads,
    )
    from weightpulse._quantize.checkpoints import map_tensors

    for path in sorted(source, key=lambda path: natural_key(os.path.abspath(path))):
        profiler._add(map_tensors(Path(path).expanduser()), os.fspath(path))
    return profiler.profile()
