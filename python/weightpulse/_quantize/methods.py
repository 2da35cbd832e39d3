"""The two kinds of `quantization_config` that we know: what each asks for, and for which layers."""

import re
from collections.abc import Iterable
from typing import Any, NoReturn, Protocol

import torch
from compressed_tensors.compressors.format import infer_module_format
from compressed_tensors.quantization import QuantizationConfig, QuantizationScheme
from compressed_tensors.utils.match import match_targets

from weightpulse._errors import InvalidArgument
from weightpulse._modules.layers import Kind, Layer
from weightpulse._quantize.scheme import BlockFp8, Scheme

Config = dict[str, Any]

_INTEGERS = {f"int{bits}" for bits in range(2, 9)}
_WEIGHTS_IN_FORMAT = {
    "pack-quantized": _INTEGERS,
    "int-quantized": _INTEGERS,
    "float-quantized": {"float8"},
    "naive-quantized": {"float8", *_INTEGERS},
    "mxfp4-pack-quantized": {"float4"},
    "mxfp8-quantized": {"float8"},
}


class Method(Protocol):
    schemes: list[Scheme]
    scale_name: str
    skip_list: str

    def scheme_for(self, layer: Layer) -> Scheme | None:
        """Return the layer's scheme, or None if the layer is not quantised."""

    def unlisted(self, left: Iterable[Layer]) -> set[str]:
        """Name the unquantised layers in `left` that some loader would expect to be quantised."""

    def config(self, also_skipped: set[str]) -> Config:
        """The `quantization_config` of the result."""


def method_of(config: Config) -> Method:
    name = config.get("quant_method")
    try:
        if name == "fp8":
            return _Fp8(config)
        if name == "compressed-tensors":
            return _Compressed(config)
    except InvalidArgument:
        raise
    except (KeyError, NotImplementedError, TypeError, ValueError, re.error) as error:
        cause = " ".join(str(error).split())
        raise InvalidArgument(f"the {name} recipe is not valid: {cause}") from None
    _refuse("quant_method", name, 'use "fp8" or "compressed-tensors"')


def _refuse(key: str, value: object, reason: str = "") -> NoReturn:
    raise InvalidArgument(
        f"the recipe's {key} is {value!r}, which weightpulse does not support"
        + (f"; {reason}" if reason else "")
    )


def _check_keys(
    config: Config, free: set[str], choices: dict[str, tuple[object, ...]], within: str = ""
) -> None:
    """Refuse any key that is set, unless it is in `free` or has one of its `choices`."""
    for key, value in config.items():
        if value and key not in free and value not in choices.get(key, ()):
            known = " or ".join(map(repr, choices.get(key, ())))
            _refuse(within + key, value, known and f"use {known}")


class _Fp8:
    scale_name = "weight_scale_inv"
    _LISTS = ("modules_to_not_convert", "ignored_layers")

    def __init__(self, config: Config) -> None:
        choices: dict[str, tuple[object, ...]] = {
            "activation_scheme": ("dynamic",),
            "expert_dtype": ("fp8",),
            "fmt": ("e4m3", "e4m3fn", "float8_e4m3fn"),
            "scale_fmt": ("float", "ue8m0"),
        }
        _check_keys(
            config, {"quant_method", "weight_block_size", "dequantize", *self._LISTS}, choices
        )
        # vLLM would take a missing size for one scale to a tensor.
        self._config = {"weight_block_size": [128, 128], **config, "activation_scheme": "dynamic"}
        block = self._config["weight_block_size"]
        if not (isinstance(block, list) and len(block) == 2):
            _refuse("weight_block_size", block, "give rows and columns, such as [128, 128]")
        self.schemes: list[Scheme] = [
            BlockFp8(block, by_powers_of_two=config.get("scale_fmt") == "ue8m0")
        ]
        self._lists = [key for key in self._LISTS if config.get(key) is not None]
        self.skip_list = (self._lists or self._LISTS)[0]
        for key in self._lists:
            if not isinstance(config[key], list) or not all(
                isinstance(n, str) for n in config[key]
            ):
                _refuse(key, config[key], "give a list of names")
        self._skipped = tuple(dict.fromkeys(name for key in self._lists for name in config[key]))
        # transformers reads each entry as a name's ending, or as a pattern for its first whole
        # parts.
        either = "|".join(f"(?:{each})" for each in self._skipped) or "(?!)"
        self._beginning = re.compile(rf"(?:{either})(?:$|\.|(?<=\.))")

    def scheme_for(self, layer: Layer) -> Scheme | None:
        is_skipped = any(n.endswith(self._skipped) or self._beginning.match(n) for n in layer.names)
        is_taken = layer.kind in (Kind.LINEAR, Kind.FUSED_EXPERTS) and not is_skipped
        return self.schemes[0] if is_taken else None

    def unlisted(self, left: Iterable[Layer]) -> set[str]:
        """vLLM knows only whole names. transformers spares the head only if there is no list."""
        layers = [layer for layer in left if layer.kind != Kind.EMBEDDING]
        if not self._lists and all(layer.kind == Kind.HEAD for layer in layers):
            return set()
        listed = [set(self._config[key]) for key in self._lists] or [set()]
        return {name for layer in layers for name in layer.names} - set.intersection(*listed)

    def config(self, also_skipped: set[str]) -> Config:
        if not also_skipped:
            return self._config
        names = list(dict.fromkeys([*self._skipped, *sorted(also_skipped)]))
        return self._config | dict.fromkeys(self._lists or [self.skip_list], names)


class _Compressed:
    scale_name = "weight_scale"
    skip_list = "ignore"

    def __init__(self, config: Config) -> None:
        free = {"quant_method", "config_groups", "format", "ignore", "quantization_status"}
        for_loaders = {"dequantize", "run_compressed", "use_optimized_inference"}
        _check_keys(config, {*free, *for_loaders, "global_compression_ratio", "version"}, {})
        parsed = QuantizationConfig.model_validate(config)
        is_complete = parsed.quantization_status == "compressed" and all(
            isinstance(group, dict) for group in config["config_groups"].values()
        )
        self.schemes: list[Scheme] = []
        self._by_target: dict[str, Scheme | None] = {}
        for name, group in parsed.config_groups.items():
            self._check_activations(name, group)
            scheme = None
            if group.weights:
                group.format = group.format or parsed.format
                if group.format in ("dense", "fakequant", "mixed-precision"):
                    group.format = infer_module_format(torch.nn.Linear, group).value
                    is_complete = False
                self._check_weights(name, group)
                self.schemes.append(scheme := Scheme(f'group "{name}"', group))
            self._by_target |= dict.fromkeys(group.targets, scheme)
        if not self.schemes:
            _refuse("config_groups", config["config_groups"], "none of them quantises weights")
        self._ignored = parsed.ignore or []
        for pattern in (*self._by_target, *self._ignored):
            if pattern.startswith("re:"):
                re.compile(pattern.removeprefix("re:"))
        self._linear = torch.nn.Linear(1, 1, device="meta")
        self._embedding = torch.nn.Embedding(1, 1, device="meta")
        self._config = config
        if not is_complete:
            formats = {group.format for group in parsed.config_groups.values() if group.weights}
            self._config = config | {
                "config_groups": parsed.model_dump(mode="json")["config_groups"],
                "format": formats.pop() if len(formats) == 1 else "mixed-precision",
                "quantization_status": "compressed",
            }

    def scheme_for(self, layer: Layer) -> Scheme | None:
        # An engine does not count a head as "Linear", so only its name selects it.
        kinds = {Kind.EMBEDDING: self._embedding, Kind.HEAD: None}
        if layer.kind == Kind.OTHER:
            return None
        names = layer.names
        if layer.kind == Kind.FUSED_EXPERTS:
            names += tuple(f"{name}.0.down_proj" for name in names)
        return self._match(names, kinds.get(layer.kind, self._linear))

    def unlisted(self, left: Iterable[Layer]) -> set[str]:
        return {
            name
            for layer in left
            for name in layer.names
            if layer.kind not in (Kind.EMBEDDING, Kind.FUSED_EXPERTS)
            and self._match((name,), self._linear)
            and (name == layer.names[0] or not name.endswith("experts"))
        }

    def config(self, also_skipped: set[str]) -> Config:
        more = {"ignore": [*self._ignored, *sorted(also_skipped)]} if also_skipped else {}
        return self._config | more

    def _match(self, names: tuple[str, ...], module: torch.nn.Module | None) -> Scheme | None:
        if any(match_targets(name, module, self._ignored) for name in names):
            return None
        for each in (None, module):  # A name counts for more than a class.
            for name in names:
                if targets := match_targets(name, each, self._by_target):
                    return self._by_target[targets[0]]
        return None

    @staticmethod
    def _check_activations(name: str, group: QuantizationScheme) -> None:
        for key in ("input_activations", "output_activations"):
            if (activations := getattr(group, key)) and activations.dynamic is not True:
                dynamic = getattr(activations.dynamic, "value", activations.dynamic)
                _refuse(f"{name}.{key}.dynamic", dynamic, "their scales need calibration")

    @staticmethod
    def _check_weights(name: str, group: QuantizationScheme) -> None:
        weights, is_mx = group.weights.model_dump(mode="json"), group.format.startswith("mx")
        free = {"num_bits", "type", "symmetric", "group_size", "block_structure", "zp_dtype"}
        # These keys, and an `actorder` that leaves the columns in order, record only how a
        # checkpoint's codes were once chosen.
        free |= {"observer", "observer_kwargs"}
        choices: dict[str, tuple[object, ...]] = {
            "strategy": ("channel", "group", "block")[: 3 if weights["symmetric"] else 2],
            "actorder": ("weight", "static"),
            "scale_dtype": ("torch.uint8",) if is_mx else (),
        }
        _check_keys(weights, free, choices, f"{name}.weights.")
        sort = f"{weights['type']}{weights['num_bits']}"
        if weights["type"] == "float" and not weights["symmetric"]:
            sort = f"asymmetric {sort}"
        if sort not in _WEIGHTS_IN_FORMAT.get(group.format, ()):
            _refuse(f"format for {sort} weights", group.format)
        for key, needed in {"group_size": 32, "scale_dtype": "torch.uint8"}.items():
            if is_mx and weights.get(key) != needed:
                _refuse(f"{name}.weights.{key}", weights.get(key), f"use {needed!r}")
