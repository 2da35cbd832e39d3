"""Turns whatever a trainer passes into the tensors of a step."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from weightpulse import _core
from weightpulse._errors import InvalidArgument
from weightpulse._tensors.borrowed import (
    DTENSOR_ADVICE,
    ZERO3_ADVICE,
    Model,
    Transform,
    Weights,
    is_distributed,
    is_module,
    tie_key,
    transformed,
)

if TYPE_CHECKING:
    from weightpulse._modules.source import ModuleSource
    from weightpulse._quantize.quantizer import Quantizer

Pairs = Iterable[tuple[str, Any]]
Recipe = Mapping[str, Any] | str | os.PathLike[str] | Any  # A library's config object too.
Peft = Literal["merged", "adapter"]


def check_peft(peft: object) -> None:
    if peft not in (None, "merged", "adapter"):
        raise InvalidArgument(f'peft must be "merged" or "adapter", not {peft!r}')


def quantizer_for(
    recipe: Recipe | None, cast: _core.Cast, peft: Peft | None = None, files: Any = None
) -> Quantizer | None:
    if recipe is None:
        return None
    if peft == "adapter":
        raise InvalidArgument('an adapter cannot be quantised; use peft="merged"')
    try:
        from weightpulse._quantize.quantizer import Quantizer
    except ImportError as error:
        raise InvalidArgument(
            f'quantize needs the packages of the extra "quantize": {error}'
        ) from error
    return Quantizer(recipe, cast, files)


class Gathered(Iterator[tuple[str, Any]]):
    """The names and tensors that a framework gathers from `model`.

    `dtype` spares those that the model keeps in float32. With no model to ask, it spares all.
    """

    def __init__(self, pairs: Pairs, model: Any) -> None:
        self._pairs, self.model = iter(pairs), model

    def __next__(self) -> tuple[str, Any]:
        return next(self._pairs)


class Outlet:
    """For each step, call `open`, then `convert` on each batch of what that gave, then `check`.

    With a `quantizer`, each converted batch must pass through `coded`, and the step ends with
    `held_back`. The quantizer then does the casting too, and `cast` leaves the core none to do.
    A `publisher` is told of a module's config, and its stream decides between a module's forms.
    """

    def __init__(
        self,
        cast: _core.Cast,
        transform: Transform | None = None,
        peft: Peft | None = None,
        publisher: _core.Publisher | _core.ShardedPublisher | None = None,
        files: Any = None,
        *,
        in_ranks: bool = False,
        quantizer: Quantizer | None = None,
    ) -> None:
        self.quantizer = quantizer
        self._asked, files = (quantizer.cast, quantizer.files) if quantizer else (cast, files)
        self.cast = _core.Cast() if quantizer else cast
        self.transform = transform
        self._peft, self._publisher, self._in_ranks = peft, publisher, in_ranks
        self._files = Path(files).expanduser().absolute() if files else None
        self._found = (
            {each["name"]: each for each in publisher.found_tensors()} if publisher else {}
        )
        self._names = set(self._found or (quantizer.names if quantizer else ()))
        self._source: ModuleSource | None = None
        self._seen: list[tuple[str, tuple[int, ...]]] | None = []
        self._untold: dict[str, bytes] | None = None  # Config files, until the publisher has them.
        self._has_asked_model = False
        self.views = ""

    def look(self, weights: Model | Pairs, anchor: bool = False) -> tuple[Any, object]:
        """Return what `open` takes, and any token that changes whenever its views would."""
        if anchor:
            self._names = set(self.quantizer.names if self.quantizer else ())
        if anchor or self._seen is not None:
            self._seen = []
        if isinstance(weights, Gathered) and not self._has_asked_model:
            self._spare_what_is_wide(weights.model)
        if not is_module(weights):
            if self._peft:
                raise InvalidArgument("peft needs the model itself, not its tensors")
            if self.quantizer:
                self._look_at_tensors(self.quantizer, weights, anchor)
                return weights, None
            if self._source and self._publisher:
                self._publisher.describe({}, None, "")
            self._source, self.cast, self.views = None, self._asked, ""
            return weights, None
        from weightpulse._modules.source import ModuleSource

        source = self._source = self._source or ModuleSource(
            self._asked,
            self._peft,
            self._found,
            is_live=self.transform is not None,
            in_ranks=self._in_ranks,
        )
        tensors = source.look(weights)
        if self.quantizer:
            self.quantizer.begin(source.cast, anchor, *source.layers(weights), self._names)
        else:
            self.cast, self.views = source.cast, source.views
        if self._publisher and (files := source.new_files(weights, self._files)) is not None:
            self._untold = files
        self._describe({})
        return tensors, (source.places, source.cast) if source.is_in_place else None

    @property
    def buffers(self) -> set[str]:
        """Those of the module that was looked at, by their names on the wire."""
        return self._source.buffers if self._source else set()

    def open(self, looked: Any, *, takes_strided: bool = False) -> Weights | Pairs:
        if self._source and takes_strided and (strided := self._source.strided(looked)):
            return strided
        return self._source.weights(looked) if self._source else looked

    def whole(self, weights: Model) -> Weights:
        """All at once, for callers that cannot take a tensor at a time."""
        opened = self.open(self.look(weights)[0])
        batch = self.convert(dict(opened) if self._source else opened)  # type: ignore[arg-type]
        return {n: t for each in (*self.coded(batch), *self.held_back()) for n, t in each.items()}

    def convert(self, batch: Weights) -> Weights:
        batch = transformed(batch, self.transform)
        if self._names and not self._source and (extra := batch.keys() - self._names):
            # The stream began from a checkpoint, which has a tied tensor only once.
            sent = {_tie_key(tensor) for name, tensor in batch.items() if name not in extra}
            batch = {n: t for n, t in batch.items() if n not in extra or _tie_key(t) not in sent}
        if self._seen is not None:
            self._seen += [
                (name, tuple(tensor.shape))
                for name, tensor in batch.items()
                if hasattr(tensor, "dtype") and not getattr(tensor, "is_nested", False)
            ]
        return batch

    def coded(self, batch: Weights, *, is_lasting: bool = False) -> Iterator[Weights]:
        """Yield batches that stand for this one. Say if its memory lasts until `held_back`."""
        if not self.quantizer:
            return iter([batch])
        for name, tensor in batch.items():
            if is_distributed(tensor) and not self._in_ranks:
                raise InvalidArgument(f'tensor "{name}" {DTENSOR_ADVICE}')
        return self.quantizer.take(batch, is_lasting=is_lasting)

    def held_back(
        self, exchange: Callable[[bytes], list[bytes]] = lambda own: [own]
    ) -> Iterator[Weights]:
        """Yield the batches that had to wait for other ranks."""
        return self.quantizer.finish(exchange) if self.quantizer else iter(())

    def check(self) -> None:
        """Judge the tensors of a first step, or of an anchor."""
        if self._seen is None:
            return
        for name, shape in self._seen:
            if shape == (0,) and name.endswith("weight"):
                raise InvalidArgument(f'tensor "{name}" is empty{ZERO3_ADVICE}')
        self._seen = None

    def _spare_what_is_wide(self, model: Any) -> None:
        from weightpulse._modules.pretrained import wide_patterns

        self._has_asked_model, narrow = True, self._asked.dtype
        if narrow == "float32":
            return
        wide = ["*"] if model is None else wide_patterns(model, narrow)
        self._asked = _core.Cast(dtype=narrow, keep=[*self._asked.keep, *wide])
        if self._publisher and not self.quantizer:
            self._publisher.describe({}, self._asked.keep, "")

    def _look_at_tensors(
        self, quantizer: Quantizer, weights: Weights | Pairs, anchor: bool
    ) -> None:
        quantizer.begin(self._asked, anchor, {}, {})
        if self._source or self._seen is not None:
            self._source, self._untold = None, {}
        self._describe(weights if isinstance(weights, Mapping) and not self.transform else {})

    def _describe(self, given: Weights) -> None:
        if self._publisher and (files := self._untold) is not None:
            if self.quantizer:
                files = self.quantizer.with_config(files, given, self._found)
            self._publisher.describe(files, self.cast.keep, self.views)
            self._untold = None


def _tie_key(tensor: Any) -> object:
    """Empty shards all look tied, but any rank with elements can tell."""
    if not is_distributed(tensor):
        return tie_key(tensor)
    local = tensor.to_local()
    return tensor.shape, tensor.placements, tie_key(local) if local.numel() else None
