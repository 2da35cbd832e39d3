"""What a model of transformers or diffusers declares of itself, and the files that it saves."""

import copy
import importlib
import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from weightpulse._errors import InvalidArgument
from weightpulse._tensors.borrowed import dtype_name


def is_transformer(model: Any) -> bool:
    library = sys.modules.get("transformers.modeling_utils")
    if library is None or not isinstance(model, library.PreTrainedModel):
        return False
    importlib.import_module("weightpulse._hooks.transformers")
    return True


def declared_ties(model: Any) -> dict[str, str]:
    return dict(getattr(model, "all_tied_weights_keys", None) or {})


def settings_of(model: Any) -> list[object]:
    """Return the state of the configs from which the model's files are saved."""
    parts = [getattr(model, name, None) for name in ("config", "generation_config")]
    return [vars(part) for part in parts if hasattr(part, "save_pretrained")]


def files_from(save: Callable[[str], object]) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        save(folder)
        return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def save_configs(
    model: Any, folder: str, dtype: torch.dtype | None, *, unties: bool = False
) -> None:
    config = getattr(model, "config", None)
    if hasattr(model, "save_config"):
        model.save_config(folder)
    elif config is not None and hasattr(config, "save_pretrained"):
        config = copy.deepcopy(config)
        config.architectures = [type(model).__name__.removeprefix("FSDP")]
        parts = [getattr(config, name, None) for name in getattr(config, "sub_configs", ())]
        for part in filter(None, [config, *parts]):
            if dtype and (part is config or getattr(part, "dtype", None)):
                part.dtype = dtype_name(dtype)
            if unties and getattr(part, "tie_word_embeddings", False):
                part.tie_word_embeddings = False
        if is_transformer(model) and model._auto_class:
            from transformers.dynamic_module_utils import custom_object_save

            custom_object_save(model, folder, config=config)
        config.save_pretrained(folder)
    if hasattr(generation := getattr(model, "generation_config", None), "save_pretrained"):
        generation.save_pretrained(folder)  # type: ignore[union-attr]


def under_given(files: dict[str, bytes], given: Path) -> dict[str, bytes]:
    """Drop the `files` that the folder `given` has too, but correct its config.json's dtype."""
    result = {name: data for name, data in files.items() if not (given / name).exists()}
    for name in {"config.json"} & files.keys() - result.keys():
        ours, result[name] = json.loads(files[name]), (given / name).read_bytes()
        try:
            theirs = json.loads(result[name])
            keys = [key for key in ("dtype", "torch_dtype") if key in theirs and "dtype" in ours]
            mended = theirs | dict.fromkeys(keys, ours.get("dtype"))
        except (TypeError, ValueError):
            raise InvalidArgument(f"{given / name} is not a JSON object") from None
        if mended != theirs:
            result[name] = json.dumps(mended, indent=2).encode() + b"\n"
    return result
