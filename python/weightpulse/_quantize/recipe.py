"""Reads what `quantize=` names."""

import json
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from weightpulse._errors import InvalidArgument
from weightpulse._quantize.checkpoints import Stored, list_tensors, read_json
from weightpulse._quantize.methods import Config, Method, method_of

_CALIBRATED = re.compile(r"(input|output|activation|k|v|kv)_(global_)?scale|(weight_)?g_idx")


@dataclass
class Recipe:
    method: Method
    model_config: Config | None = None  # The model's whole config, if the recipe came from one.
    folder: Path | None = None
    tensors: dict[str, Stored] = field(default_factory=dict)  # Of the folder, if it has weights.

    def usual_dtype(self) -> torch.dtype | None:
        """The dtype of the rollout model's unquantised layers, if that is 16 bits wide."""
        narrow = [
            (math.prod(each.shape), each.dtype)
            for name, each in self.tensors.items()
            if each.dtype in (torch.bfloat16, torch.float16) and "scale" not in name
        ]
        config = self.model_config or {}
        named = {"bfloat16": torch.bfloat16, "float16": torch.float16}.get(
            str(config.get("dtype") or config.get("torch_dtype"))
        )
        return max(narrow, key=lambda each: each[0])[1] if narrow else named


def read_recipe(given: object) -> Recipe:
    folder = None
    if isinstance(given, (str, os.PathLike)):
        path = Path(given).expanduser().absolute()
        folder = path if path.is_dir() else None
        config = read_json(path / "config.json" if folder else path)
    else:
        fields = given.to_dict() if hasattr(given, "to_dict") else given
        if not isinstance(fields, Mapping):
            raise InvalidArgument(
                "quantize must be a quantization_config, or a folder or a file that has one, "
                f"but this is a {type(given).__name__}"
            )
        config = json.loads(json.dumps(dict(fields), default=_plain))
    if "quant_method" in config:
        return Recipe(method_of(config))
    for part in (config, config.get("text_config")):
        if isinstance(part, dict) and isinstance(found := part.get("quantization_config"), dict):
            method, whole = method_of(found), config if "model_type" in config else None
            return Recipe(method, whole, folder, _stored_in(folder, method) if folder else {})
    name = given if isinstance(given, (str, os.PathLike)) else "the recipe"
    raise InvalidArgument(f"{name} has no quantization_config, and no quant_method")


def _plain(value: Any) -> object:
    """Make JSON of the other values in a library's config: enums, dtypes and pydantic models."""
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    return getattr(value, "value", str(value))


def _stored_in(folder: Path, method: Method) -> dict[str, Stored]:
    tensors = list_tensors(folder)
    for name in tensors:
        if _CALIBRATED.fullmatch(name.rpartition(".")[2]):
            raise InvalidArgument(f'{folder} has tensor "{name}", which needs calibration')
    if tensors and not any(name.endswith(method.scale_name) for name in tensors):
        raise InvalidArgument(
            f'{folder} has no tensor "{method.scale_name}", so its weights do not follow its config'
        )
    return tensors
