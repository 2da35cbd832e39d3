"""How sparse a run's updates are."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from weightpulse import _core
from weightpulse._api.patch import StrPath, cast_of
from weightpulse._api.store import Location, native_store
from weightpulse._api.stream import StreamOptions, execution_of, stream_options
from weightpulse._errors import InvalidArgument
from weightpulse._publish.batches import whole_step
from weightpulse._publish.plan import Recipe, first_plan, plan_step, settings_for
from weightpulse._tensors.borrowed import Borrowed, Model
from weightpulse._tensors.settings import Settings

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
        sizes = max_gap, learning_rate, step_time, utilisation
        self._native = _core.Profiler(_options(self._plan.settings, *sizes, {"threads": threads}))

    def add(self, weights: Model, step: int, *, gradient_density: float | None = None) -> None:
        """Take the weights of the next step: a mapping, or a module as it would be published."""
        plan, tensors = plan_step(weights, self._plan)
        borrowed = Borrowed(whole_step(plan, tensors), writable=False)
        if plan.is_first:
            self._native.describe(plan.description)
        self._native.add(borrowed.tensors, f"step {step}", gradient_density)
        self._plan = dataclasses.replace(plan, is_first=False)

    def profile(self) -> Profile:
        """Report on the steps so far."""
        return Profile(self._native.profile())


def _options(
    settings: Settings,
    max_gap: int,
    learning_rate: float,
    step_time: float,
    utilisation: float,
    options: StreamOptions,
) -> _core.ProfileOptions:
    return _core.ProfileOptions(
        cast=settings.cast,
        quantize=settings.recipe,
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
    stream, view = stream_options(options), settings_for(cast_of(dtype, keep), quantize)
    settings = _options(view, max_gap, learning_rate, step_time, utilisation, options)
    if not isinstance(source, Sequence) or isinstance(source, str):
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
    return Profile(_core.profile(source, settings))
