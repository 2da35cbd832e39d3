"""Works out, before any tensor is read, what a step will send."""

from __future__ import annotations

import glob
import json
import os
from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from weightpulse import _core
from weightpulse._errors import InvalidArgument
from weightpulse._tensors.borrowed import Model, Transform, is_module
from weightpulse._tensors.places import places_of
from weightpulse._tensors.settings import Peft, Settings

if TYPE_CHECKING:
    from weightpulse._modules.source import ModulePlan

Pairs = Iterable[tuple[str, Any]]
Recipe = Mapping[str, Any] | str | os.PathLike[str] | Any  # A library's config object too.


def settings_for(
    cast: _core.Cast,
    quantize: Recipe | None = None,
    transform: Transform | None = None,
    peft: Peft | None = None,
    files: Any = None,
) -> Settings:
    if peft not in (None, "merged", "adapter"):
        raise InvalidArgument(f'peft must be "merged" or "adapter", not {peft!r}')
    folder = Path(files).expanduser().absolute() if files else None
    if quantize is None:
        return Settings(cast, transform, peft, files=folder)
    if peft == "adapter":
        raise InvalidArgument('an adapter cannot be quantised; use peft="merged"')
    recipe = _read_recipe(quantize)
    return Settings(recipe.cast_for(cast), transform, peft, recipe, folder or recipe.folder())


def _read_recipe(given: Recipe) -> _core.Recipe:
    if isinstance(given, (str, os.PathLike)):
        return _core.Recipe.open(given)
    fields = given.to_dict() if hasattr(given, "to_dict") else given
    if not isinstance(fields, Mapping):
        raise InvalidArgument(
            "quantize must be a quantization_config, or a folder or a file that has one, "
            f"but this is a {type(given).__name__}"
        )
    return _core.Recipe.parse(json.dumps(dict(fields), default=_plain))


def _plain(value: Any) -> object:
    """Make JSON of the other values in a library's config: enums, dtypes and pydantic models."""
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    return getattr(value, "value", str(value))


class Gathered(Iterator[tuple[str, Any]]):
    """The names and tensors that a framework gathers from `model`.

    The publisher's `dtype` does not round the tensors that `model` keeps in float32. If `model` is
    None, no tensor is rounded.
    """

    def __init__(self, pairs: Pairs, model: Any) -> None:
        self._pairs, self.model = iter(pairs), model

    def __next__(self) -> tuple[str, Any]:
        return next(self._pairs)


class Declared(dict[str, Any]):
    """A framework's tensors, of which `dtype` does not round those named in `wide`."""

    def __init__(self, tensors: Mapping[str, Any], wide: Iterable[str]) -> None:
        super().__init__(tensors)
        self.wide = sorted(map(glob.escape, wide))


class Description(NamedTuple):
    """The fields of the core's ModelDescription."""

    files: dict[str, bytes]
    keep: list[str]
    views: str
    buffers: list[str]
    layers: Mapping[str, tuple[_core.LayerKind, str, bool]]


@dataclass(frozen=True, eq=False)
class Plan:
    """How the weights of one step become tensors.

    Attributes:
        names: The tensor names of the stream, or else of the rollout checkpoint. May be empty.
        is_first: No step has succeeded since the start or an anchor, so all checks must run.
        gathered_cast: The settings' cast, extended to spare the tensors that a Gathered or a
            Declared keeps in float32.
        memory_key: Stays equal while the step's tensors are the same views of the same memory.
    """

    settings: Settings
    names: Collection[str]
    is_first: bool = True
    gathered_cast: _core.Cast | None = None
    module: ModulePlan | None = None
    memory_key: object = None

    @property
    def cast(self) -> _core.Cast:
        return self.module.layout.cast if self.module else self.gathered_cast or self.settings.cast

    @property
    def description(self) -> Description:
        if not self.module:
            return Description({}, self.cast.keep, "", [], {})
        layout, files = self.module.layout, self.module.files or {}
        views = "" if self.settings.recipe else layout.views
        return Description(files, self.cast.keep, views, layout.buffers, layout.layers)


def first_plan(settings: Settings, *, is_anchor: bool = False) -> Plan:
    """The plan to start from. An anchor need not keep to the stream's names."""
    rollout = set(settings.recipe.names() if settings.recipe else ())
    return Plan(settings, rollout if is_anchor else settings.found or rollout)


def plan_step(weights: Model | Pairs, earlier: Plan, *, anchor: bool = False) -> tuple[Plan, Any]:
    """Return the step's plan, and its tensors: a module's live ones, or else `weights`."""
    settings, plan, tensors = earlier.settings, earlier, weights
    if anchor:
        plan = replace(plan, names=first_plan(settings, is_anchor=True).names, is_first=True)
    if isinstance(weights, Gathered) and not plan.gathered_cast:
        plan = replace(plan, gathered_cast=_sparing_float32(settings.cast, weights.model))
    if isinstance(weights, Declared) and weights.wide and settings.cast.dtype != "float32":
        keep = [*settings.cast.keep, *weights.wide]
        plan = replace(plan, gathered_cast=_core.Cast(dtype=settings.cast.dtype, keep=keep))
    module = None
    if is_module(weights):
        from weightpulse._modules.source import plan_module

        module, tensors = plan_module(weights, settings, plan.module, is_anchor=anchor)
    elif settings.peft:
        raise InvalidArgument("peft needs the model itself, not its tensors")
    plan = replace(plan, module=module, memory_key=None)
    if not (anchor or settings.transform):
        if type(tensors) in (dict, OrderedDict):
            tensors = dict(tensors)  # This keeps them alive, even if the caller's dict changes.
        plan = replace(plan, memory_key=_memory_key(module, tensors))
    return plan, tensors


def _sparing_float32(cast: _core.Cast, model: Any) -> _core.Cast:
    if cast.dtype == "float32":
        return cast
    from weightpulse._modules.casts import wide_patterns

    wide = ["*"] if model is None else wide_patterns(model, cast.dtype)
    return _core.Cast(dtype=cast.dtype, keep=[*cast.keep, *wide])


def _memory_key(module: ModulePlan | None, tensors: Any) -> object:
    if module:
        return (module.places, module.layout) if module.is_in_place else None
    places = type(tensors) is dict and places_of(list(tensors.values()))
    return (list(tensors), places) if places else None
