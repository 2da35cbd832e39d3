"""The last stage of a step: chooses each tensor's published dtype, and quantises or rounds it."""

import collections
import functools
import json
import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from weightpulse import _core
from weightpulse._errors import InvalidArgument, SchemaMismatch, logger
from weightpulse._modules.layers import Kind, Layer, layer_by_name
from weightpulse._quantize.checkpoints import read_json
from weightpulse._quantize.recipe import Recipe, read_recipe
from weightpulse._quantize.rows import Rows, local_part
from weightpulse._quantize.scheme import FLOATS, Scheme
from weightpulse._tensors.borrowed import Weights, check_has_memory, dtype_name, tie_key
from weightpulse._tensors.placements import Placed
from weightpulse._tensors.settings import Settings

Exchange = Callable[[bytes], list[bytes]]
_USUAL_HEAD = Layer(Kind.HEAD, ("lm_head",))  # Where it is tied, it may not be among the tensors.
_CODED = re.compile("weight_(packed|scale|scale_inv|shape|zero_point)$")


def with_recipe(settings: Settings, given: object) -> Settings:
    """Read a recipe. Its rollout checkpoint gives the dtype and the files, unless they were set."""
    recipe, cast = read_recipe(given), settings.cast
    usual = dtype_name(recipe.usual_dtype() or torch.float32)
    if recipe.tensors and recipe.usual_dtype() and cast.dtype not in ("float32", usual):
        raise InvalidArgument(f"dtype is {cast.dtype}, but {recipe.folder} is {usual}")
    if cast.dtype == "float32":
        cast = _core.Cast(dtype=usual, keep=cast.keep)
    return replace(settings, recipe=recipe, cast=cast, files=settings.files or recipe.folder)


class Quantizer:
    """Quantises and rounds the steps of one model. It never changes once it is made.

    Args:
        layers: A module's layers, by tensor name. Any other tensor's layer is guessed from its
            name.
        tied: Maps each tied name that a module's checkpoint leaves out to the name that stays. A
            left-out name is sent only if it is in `wanted`.
        files: The model's own config files, or None if no files travel.
        given: The step's tensors if they are all at hand, and else empty.

    Attributes:
        files: The same files, with the config of the quantised model if a config is known.
    """

    def __init__(
        self,
        settings: Settings,
        cast: _core.Cast,
        layers: Mapping[str, Layer],
        tied: Mapping[str, str],
        wanted: Container[str],
        files: dict[str, bytes] | None,
        given: Weights,
    ) -> None:
        recipe: Recipe = settings.recipe
        self._recipe = recipe
        self._method, self._stored = self._recipe.method, self._recipe.tensors
        self._usual, self._cast, self._layers = self._recipe.usual_dtype(), cast, layers
        self._tied = {name: first for name, first in tied.items() if name in wanted}
        self._scheme_of = functools.cache(self._method.scheme_for)
        for name in tied.keys() & layers.keys():
            if not self._stored and self._scheme_of(layers[name]):
                raise InvalidArgument(
                    f'the recipe quantises "{name}", which is tied to "{tied[name]}"; '
                    f"add its layer to {self._method.skip_list}"
                )
        self._listed: set[str] | None = None  # The layers that the config adds to its skip list.
        self.files = {} if files is None else self._with_config(files, given, settings)

    def _with_config(
        self, files: dict[str, bytes], given: Weights, settings: Settings
    ) -> dict[str, bytes]:
        found = settings.found
        config = self._recipe.model_config
        if not self._stored or not config:
            path = settings.files and settings.files / "config.json"
            if "config.json" in files:
                config = json.loads(files["config.json"])
            elif path and path.exists():
                config = read_json(path)
        if not config:
            if found and not any(name.endswith(self._method.scale_name) for name in found):
                raise InvalidArgument(
                    "the stream is not quantised in this way, and would keep a config that says "
                    "so; start a new stream, or pass the model's folder as files"
                )
            return files
        if not self._stored or config is not self._recipe.model_config:
            shapes = {name: tuple(getattr(t, "shape", ())) for name, t in given.items()}
            by_name = (layer_by_name(*each) for each in shapes.items() if isinstance(each[0], str))
            layers = self._layers.values() or [*filter(None, by_name), _USUAL_HEAD]
            self._listed = self._unlisted(layers)
            config = config | {"quantization_config": self._method.config(self._listed)}
        return files | {"config.json": json.dumps(config, indent=2).encode() + b"\n"}

    def encode(
        self, batches: Iterable[Weights], exchange: Exchange, *, is_lasting: bool, is_first: bool
    ) -> Iterator[Weights]:
        """Yield the batches' quantised or rounded tensors, one at a time, with tied ones together.

        Rows that share a block with another rank's wait until the end, where the ranks meet once.
        Those rows are copied, unless the batches' memory lasts that long (`is_lasting`). With
        `is_first`, the step as a whole is also checked against the recipe.
        """
        seen: dict[str, Layer | None] = {}
        waiting: list[Rows] = []
        for group in (group for batch in batches for group in self._tied_groups(batch)):
            made: dict[str, Any] = {}
            casts: dict[torch.dtype, Any] = {}
            for name, given in group.items():
                tensor = _as_torch(name, given)
                if not (isinstance(name, str) and hasattr(tensor, "shape")):
                    made[name] = given  # Not a named tensor, which `Borrowed` will report.
                    continue
                seen[name] = self._layers.get(name) or layer_by_name(name, tensor.shape)
                if scheme := self._scheme_for(name, tensor, seen[name]):
                    rows = Rows(name, tensor, scheme, self._dtype_before(name, tensor))
                    if not rows.straddles:
                        made |= self._encode(rows)
                        continue
                    if not is_lasting:
                        rows.copy()
                    waiting.append(rows)
                elif isinstance(tensor, (torch.Tensor, Placed)):
                    dtype = self._dtype_left(name, tensor)
                    if dtype not in casts:
                        casts[dtype] = _to(tensor, dtype)
                    made[name] = casts[dtype]
                else:
                    made[name] = given
            if made:
                yield self._checked(made)

        bounds = {key: b for rows in waiting for key, b in rows.shared_bounds().items()}
        own = json.dumps([bounds, seen if is_first else {}]).encode()
        shared, all_seen = zip(*map(json.loads, exchange(own)), strict=True)
        if is_first:
            self._judge(
                {
                    name: layer and Layer(Kind(layer[0]), tuple(layer[1]))
                    for each in all_seen
                    for name, layer in each.items()
                }
            )
        while waiting:
            yield self._checked(self._encode(waiting.pop(), shared))

    def _tied_groups(self, batch: Weights) -> Iterable[Weights]:
        added = {name: batch[first] for name, first in self._tied.items() if first in batch}
        groups: dict[object, dict[str, Any]] = collections.defaultdict(dict)
        for name, tensor in (added | dict(batch)).items():
            groups[tie_key(local_part(tensor))][name] = tensor
        return groups.values()

    def _scheme_for(self, name: str, tensor: Any, layer: Layer | None) -> Scheme | None:
        if ".base_layer." in name:
            raise InvalidArgument(
                f'tensor "{name}" is within a PEFT adapter; pass the model, with peft="merged"'
            )
        if not layer or 0 in tensor.shape:
            return None
        scheme = self._scheme_of(layer)
        if name in self._stored and self._stored[name].dtype in FLOATS:
            return None
        if self._stored and layer.kind != Kind.FUSED_EXPERTS:
            scheme = self._scheme_of(layer._replace(kind=Kind.LINEAR))
        if not scheme:
            return None
        if layer.kind == Kind.FUSED_EXPERTS:
            raise InvalidArgument(
                f'tensor "{name}" holds fused experts, which cannot be quantised; pass a model '
                f'that saves them apart, or add "{layer.names[0]}" to {self._method.skip_list}'
            )
        if layer.kind == Kind.EMBEDDING and not self._stored:
            raise InvalidArgument(f'the recipe quantises the embedding "{name}"; ignore that layer')
        if dtype_name(tensor.dtype) not in map(dtype_name, FLOATS):
            raise InvalidArgument(
                f'tensor "{name}" is {dtype_name(tensor.dtype)}, but a recipe takes floats of 16 '
                "or 32 bits; weights that are quantised already need none"
            )
        zeros = f"{name}_zero_point"
        if zeros in self._stored and scheme.is_symmetric:
            raise SchemaMismatch(
                f'{self._recipe.folder} has "{zeros}", but its recipe is symmetric'
            )
        return scheme

    def _unlisted(self, layers: Iterable[Layer]) -> set[str]:
        return self._method.unlisted(layer for layer in layers if not self._scheme_of(layer))

    def _dtype_before(self, name: str, tensor: Any) -> torch.dtype:
        """Return the dtype to which a matrix is rounded before it is quantised.

        Rounding first hides the small changes that an unquantised stream would hide too.
        """
        if tensor.dtype == torch.float32 and self._cast.keeps(name):
            raise InvalidArgument(
                f'tensor "{name}" must stay float32, but the recipe quantises it; '
                f"add its layer to {self._method.skip_list}"
            )
        return self._usual if self._stored and self._usual else self._rounded(name, tensor)

    def _dtype_left(self, name: str, tensor: Any) -> torch.dtype:
        stored = self._stored.get(name)
        if stored and stored.dtype in FLOATS and tensor.dtype in FLOATS:
            return stored.dtype
        return self._rounded(name, tensor)

    def _rounded(self, name: str, tensor: Any) -> torch.dtype:
        is_cast = tensor.dtype == torch.float32 and not self._cast.keeps(name)
        dtype: torch.dtype = getattr(torch, self._cast.dtype) if is_cast else tensor.dtype
        return dtype

    def _encode(self, rows: Rows, shared: Iterable[dict[str, str]] = ()) -> dict[str, Any]:
        stem = rows.name.removesuffix("weight")
        scale = self._stored.get(stem + self._method.scale_name)
        return rows.encode(scale.dtype if scale else None, shared)

    def _checked(self, made: Weights) -> Weights:
        if not self._stored:
            return made
        for name, tensor in made.items():
            theirs = _spelt(self._stored[name]) if name in self._stored else "no such tensor"
            if hasattr(tensor, "dtype") and _spelt(tensor) != theirs:
                raise SchemaMismatch(
                    f'the recipe gives tensor "{name}" as {_spelt(tensor)}, '
                    f"but {self._recipe.folder} has {theirs}"
                )
        return made

    def _judge(self, seen: Mapping[str, Layer | None]) -> None:
        """Check the step against the recipe. `seen` covers all ranks, so all reach one verdict."""
        for pattern in self._cast.keep:
            if not any(map(_core.Cast(keep=[pattern]).keeps, seen)):
                raise InvalidArgument(f'no tensor matches the keep pattern "{pattern}"')
        if self._stored:
            self._judge_beside_checkpoint(seen)
            return
        layers = list(filter(None, seen.values()))
        used = set(map(self._scheme_of, layers))
        for scheme in self._method.schemes:
            if scheme not in used:
                raise InvalidArgument(f"the recipe's {scheme.name} applies to none of the layers")
        if self._listed is not None and (more := self._unlisted(layers) - self._listed):
            raise InvalidArgument(
                f'layer "{min(more)}" is not quantised, but the config would not say so; '
                f"add its whole name to {self._method.skip_list}"
            )

    def _judge_beside_checkpoint(self, seen: Mapping[str, Layer | None]) -> None:
        """A trainer may lack whole layers, as transformers lacks a draft head."""
        lacking = sorted(n for n in self._stored if _CODED.sub("weight", n) not in seen)
        if lacking:
            logger.warning(
                'the weights lack %d of the tensors in %s, such as "%s"',
                len(lacking),
                self._recipe.folder,
                lacking[0],
            )


def _as_torch(name: str, given: Any) -> Any:
    if hasattr(given, "__array_interface__") and given.dtype.name in map(dtype_name, FLOATS):
        bits = given.astype(given.dtype.newbyteorder("="), order="C").view(f"i{given.itemsize}")
        return torch.asarray(bits, device="cpu").view(getattr(torch, given.dtype.name))
    if isinstance(local := local_part(given), torch.Tensor):
        try:
            check_has_memory(local)
        except InvalidArgument as error:
            raise InvalidArgument(f'tensor "{name}" {error}') from None
    return given


def _to(tensor: Any, dtype: torch.dtype) -> Any:
    if isinstance(tensor, Placed):
        (box,) = tensor.boxes
        return Placed.run(box.tensor.to(dtype), tensor.shape, box.offset[0])
    return tensor.detach().to(dtype)


def _spelt(tensor: Any) -> str:
    return f"{dtype_name(tensor.dtype)} {list(tensor.shape)}"
