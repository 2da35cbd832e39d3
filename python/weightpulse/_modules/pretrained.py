"""What a model of transformers or diffusers declares of itself, and the files that it saves."""

import contextlib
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
from weightpulse._modules.live import walk
from weightpulse._tensors.borrowed import dtype_name

Config = dict[str, Any]

_SPECIAL_TOKENS = ("bos_token_id", "eos_token_id", "pad_token_id")
# These keys tell how a model was loaded or trained, and not what it computes.
_INCIDENTAL = {
    *("_name_or_path", "architectures", "auto_map", "dtype", "gradient_checkpointing"),
    *("output_attentions", "output_hidden_states", "output_router_logits", "return_dict"),
    *("torch_dtype", "transformers_version", "use_cache"),
}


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
    generation: Any = getattr(model, "generation_config", None)
    if hasattr(generation, "save_pretrained"):
        try:
            generation.save_pretrained(folder)
        except ValueError:
            # transformers will not save settings that have no effect, though it loads them.
            generation.to_json_file(Path(folder, "generation_config.json"))


def refuse_wrapper(model: Any) -> None:
    """Refuse a wrapper that passes on its policy's config, which does not describe its tensors."""
    config = getattr(model, "config", None)
    if config is None or is_transformer(model):
        return
    for prefix, inner in walk(model):
        if is_transformer(inner) and inner.config is config:
            raise InvalidArgument(
                f'this {type(model).__name__} has the config of its part "{prefix[:-1]}", so its '
                "folder would load as a random model; publish that part, or the state_dict()"
            )


def under_given(
    files: dict[str, bytes], given: Path, model: Any, is_nested: bool
) -> dict[str, bytes]:
    """Prefer the files in the folder `given`, but correct them where the model disagrees.

    `is_nested` means that the tensors have the names of a multimodal model's language model.
    """
    result = {name: data for name, data in files.items() if not (given / name).exists()}
    for name in sorted({"config.json", "generation_config.json"} & files.keys() - result.keys()):
        ours, result[name] = json.loads(files[name]), (given / name).read_bytes()
        try:
            theirs = {**json.loads(result[name])}
        except (TypeError, ValueError):
            raise InvalidArgument(f"{given / name} is not a JSON object") from None
        if name == "config.json":
            mended = _mended_config(theirs, ours, model, is_nested)
        else:
            mended = theirs | {key: ours[key] for key in _SPECIAL_TOKENS if key in ours}
        if mended != theirs:
            result[name] = json.dumps(mended, indent=2).encode() + b"\n"
    return result


def _mended_config(theirs: Config, ours: Config, model: Any, is_nested: bool) -> Config:
    text = theirs.get("text_config")
    if isinstance(text, dict) and text.get("model_type") == ours.get("model_type"):
        # The trainer has loaded only the language model of a multimodal release.
        if not is_nested:
            return ours
        outer = {key: v for key, v in theirs.items() if key != "quantization_config"}
        outer |= {k: ours[k] for k in ("quantization_config", "tie_word_embeddings") if k in ours}
        return outer | {"text_config": _mended_config(text, ours, model, is_nested=False)}
    keys = [key for key in ("dtype", "torch_dtype") if key in theirs and "dtype" in ours]
    mended = theirs | dict.fromkeys(keys, ours.get("dtype"))
    if not is_transformer(model):
        return mended
    # Loading fills in defaults and older spellings, so only real differences remain.
    wanted, found = (_as_loaded(type(model.config), each) for each in (ours, theirs))
    mended |= {
        key: v for key, v in wanted.items() if key not in _INCIDENTAL and found.get(key) != v
    }
    if type(model).__module__.startswith("transformers.") and "architectures" in theirs:
        mended["architectures"] = ours["architectures"]
    if "quantization_config" not in ours:
        mended.pop("quantization_config", None)
    return mended


def _as_loaded(kind: Any, config: Config) -> Config:
    """A config that the model's class rejects is compared as it stands."""
    with contextlib.suppress(Exception):
        return dict(json.loads(kind.from_dict(copy.deepcopy(config)).to_json_string(False)))
    return config
