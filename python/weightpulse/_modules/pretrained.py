"""What transformers and diffusers would save of a model, and how they would load it."""

import contextlib
import copy
import glob
import json
import re
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from weightpulse._errors import InvalidArgument
from weightpulse._modules.live import Tensors, walk
from weightpulse._modules.trace import Untraceable, trace
from weightpulse._modules.views import Views
from weightpulse._tensors.borrowed import dtype_name, tied_groups


def _is_transformer(model: Any) -> bool:
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(model, library.PreTrainedModel)


def saved_views(model: Any, tensors: Tensors, may_drop: Callable[[str, str], bool]) -> Views:
    """Return the views of the checkpoint. It has no tied name that `may_drop`, given its twin's."""
    if not _is_transformer(model):
        return Views()
    quantiser = getattr(model, "hf_quantizer", None)
    if quantiser and quantiser.get_state_dict_and_metadata(model)[0] is not None:
        raise Untraceable(f"{type(quantiser).__name__} saves other tensors than the model holds")
    patterns = [
        prefix + pattern
        for prefix, module in walk(model)
        for pattern in vars(module).get(
            "_tied_weights_keys", getattr(type(module), "_tied_weights_keys", None)
        )
        or ()
    ]
    twins: dict[str, str] = {}
    for group in tied_groups(tensors):
        if len(group) == 1:
            continue
        names = sorted(group)
        spare = [name for name in names if any(re.search(each, name) for each in patterns)]
        first = next((name for name in names if name not in spare), names[-1])
        twins |= {name: first for name in spare if name != first and may_drop(name, first)}
    unsaved = {*twins, *(model._keys_to_ignore_on_save or ())}

    def convert(given: Tensors) -> Tensors:
        saved = {name: tensor for name, tensor in given.items() if name not in unsaved}
        # Before version 5, transformers saves tensors as they are.
        revert = getattr(
            sys.modules["transformers.modeling_utils"], "revert_weight_conversion", None
        )
        return dict(revert(model, saved)) if revert else saved

    views = trace(tensors, convert)
    views.twins = twins
    return views


def declared_ties(model: Any) -> dict[str, str]:
    return dict(getattr(model, "all_tied_weights_keys", None) or {})


def kept_wide(model: Any, names: list[str], dtype: torch.dtype) -> set[str]:
    """Return those of `names` that are float32 in this model when it is loaded as `dtype`."""
    patterns = [each.replace("*", ".*") for each in _declared_wide(model, dtype)]
    built = _built_dtypes(model, dtype)
    return {
        name
        for name in names
        if built.get(name) == torch.float32 or any(re.search(each, name) for each in patterns)
    }


def wide_patterns(model: Any, narrow: str) -> list[str]:
    """Return globs for the same tensors, which also match under another prefix or wrapper."""
    model = next(filter(_is_transformer, model.modules()), model)
    dtype = getattr(torch, narrow)
    built = _built_dtypes(model, dtype)
    rounded = {end for name in built if built[name] != torch.float32 for end in _endings(name)}
    globs = {f"*{each}*" for each in _declared_wide(model, dtype)}
    for name in built:
        if built[name] == torch.float32:
            ending = next((end for end in _endings(name) if end not in rounded), None)
            globs.add(f"*{glob.escape(ending)}" if ending else glob.escape(name))
    return sorted(globs)


def _endings(name: str) -> list[str]:
    """Such as ".weight" and ".norm.weight", the shortest first."""
    return [name[at:] for at in reversed(range(len(name))) if name[at] == "."]


def _declared_wide(model: Any, dtype: torch.dtype) -> list[str]:
    patterns = [*(getattr(model, "_keep_in_fp32_modules_strict", None) or ())]
    if dtype == torch.float16 or not _is_transformer(model):
        patterns += getattr(model, "_keep_in_fp32_modules", None) or ()
    return patterns


def _built_dtypes(model: Any, dtype: torch.dtype) -> dict[str, torch.dtype]:
    """What the constructor makes of `dtype`. A subclass whose constructor needs more tells none."""
    if not _is_transformer(model):
        return {}
    kind: Any = next(each for each in type(model).__mro__ if not each.__name__.startswith("FSDP"))
    with (
        contextlib.suppress(Exception),
        torch.random.fork_rng([]),
        torch.device("meta"),
        # Under ZeRO-3 it would otherwise be a second real model.
        mock.patch("transformers.modeling_utils.is_deepspeed_zero3_enabled", return_value=False),
    ):
        blank = kind._from_config(
            copy.deepcopy(model.config), dtype=dtype, attn_implementation="eager"
        )
        return {name: tensor.dtype for name, tensor in blank.state_dict().items()}
    return {}


def settings_of(model: Any) -> list[object]:
    """What the files depend on."""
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
        if _is_transformer(model) and model._auto_class:
            from transformers.dynamic_module_utils import custom_object_save

            custom_object_save(model, folder, config=config)
        config.save_pretrained(folder)
    if hasattr(generation := getattr(model, "generation_config", None), "save_pretrained"):
        generation.save_pretrained(folder)  # type: ignore[union-attr]


def under_given(files: dict[str, bytes], given: Path) -> dict[str, bytes]:
    """Let the files in `given` stand, apart from a config's dtype."""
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
