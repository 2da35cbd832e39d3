"""Which of a module's float32 tensors must stay float32 when the others are rounded."""

import contextlib
import copy
import glob
import re
import sys
from collections.abc import Mapping
from typing import Any

import torch

from weightpulse import _core
from weightpulse._errors import SchemaMismatch
from weightpulse._hooks.check import replaced
from weightpulse._modules.pretrained import is_transformer
from weightpulse._tensors.borrowed import dtype_name
from weightpulse._tracing.views import SavedTensor, Views


def cast_for(
    asked: _core.Cast,
    model: Any,
    views: Views,
    saved_tensors: Mapping[str, SavedTensor],
    dtypes: Mapping[str, torch.dtype],
    stream: Mapping[str, Mapping[str, Any]],
    is_anchor: bool,
) -> _core.Cast:
    """Extend `asked` to spare the tensors that the model or the stream keeps in float32.

    A pattern may match a name in memory, and the result then has the checkpoint's name for it.
    """
    narrow, owners = asked.dtype, views.owners(saved_tensors)
    patterns = [
        pattern
        for pattern in asked.keep
        if any(map(keeps := _core.Cast(keep=[pattern]).keeps, dtypes))
        or not any(map(keeps, views.shapes))
    ]
    by_pattern = _core.Cast(dtype=narrow, keep=patterns)
    wide = [n for n, dtype in dtypes.items() if dtype == torch.float32 and not by_pattern.keeps(n)]
    if narrow == "float32" or not wide:
        return by_pattern
    held = [each for name in wide for each in owners[name]]
    declared = kept_wide(model, held, getattr(torch, narrow))
    listed = [(n, dtype_name(d), saved_tensors[n].shape) for n, d in dtypes.items()]
    needed = {name for name in wide if declared.intersection(owners[name])}
    found = {name: _core.framework_dtype(each["dtype"]) for name, each in stream.items()}
    if not is_anchor and (rounded := [name for name in needed if found.get(name) == narrow]):
        raise SchemaMismatch(
            f'the model keeps tensor "{min(rounded)}" in float32, but the stream has it as '
            f"{narrow}; pass anchor=True to correct the stream"
        )
    kept = needed.union(_core.scales_by_context(by_pattern, listed))
    kept.update(name for name in wide if any(map(asked.keeps, owners[name])))
    if narrow in found.values():
        kept.update(name for name in wide if found.get(name) == "float32")
    return _core.Cast(dtype=narrow, keep=patterns + _patterns_for(kept, wide))


def kept_wide(model: Any, names: list[str], dtype: torch.dtype) -> set[str]:
    """Return the `names` that are float32 in this model when it is loaded as `dtype`."""
    patterns = [each.replace("*", ".*") for each in _declared_wide(model, dtype)]
    built = _built_dtypes(model, dtype)
    return {
        name
        for name in names
        if built.get(name) == torch.float32 or any(re.search(each, name) for each in patterns)
    }


def wide_patterns(model: Any, narrow: str) -> list[str]:
    """Return globs for the tensors that stay float32 when the model is loaded as `narrow`.

    The globs also match under another prefix or wrapper.
    """
    model = next(filter(is_transformer, model.modules()), model)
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
    """Return the name's suffixes, such as ".weight" and ".norm.weight", the shortest first."""
    return [name[at:] for at in reversed(range(len(name))) if name[at] == "."]


def _declared_wide(model: Any, dtype: torch.dtype) -> list[str]:
    patterns = [*(getattr(model, "_keep_in_fp32_modules_strict", None) or ())]
    if dtype == torch.float16 or not is_transformer(model):
        patterns += getattr(model, "_keep_in_fp32_modules", None) or ()
    return patterns


def _built_dtypes(model: Any, dtype: torch.dtype) -> dict[str, torch.dtype]:
    """Return each tensor's dtype when the model is built as `dtype`.

    The result is empty if the build fails, as for a subclass that needs more than a config.
    """
    if not is_transformer(model):
        return {}
    kind: Any = next(each for each in type(model).__mro__ if not each.__name__.startswith("FSDP"))
    with (
        contextlib.suppress(Exception),
        torch.random.fork_rng([]),
        torch.device("meta"),
        # Under ZeRO-3, the constructor would otherwise allocate a second real model.
        replaced(
            sys.modules["transformers.modeling_utils"], "is_deepspeed_zero3_enabled", lambda: False
        ),
    ):
        meta = kind._from_config(
            copy.deepcopy(model.config), dtype=dtype, attn_implementation="eager"
        )
        return {name: tensor.dtype for name, tensor in meta.state_dict().items()}
    return {}


def _patterns_for(kept: set[str], names: list[str]) -> list[str]:
    """Return globs that match `kept` and no other of `names`: few, as every step tests each."""

    def ending(name: str) -> str:
        return "".join(name.rpartition(".")[1:])

    mixed = {ending(name) for name in names if name not in kept}
    return sorted(
        {
            "*" + glob.escape(ending(name))
            if "." in name and ending(name) not in mixed
            else glob.escape(name)
            for name in kept
        }
    )
