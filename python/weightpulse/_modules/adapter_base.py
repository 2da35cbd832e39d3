"""The digest of the model that an adapter is trained on."""

import contextlib
import re
from collections.abc import Callable
from typing import Any

from weightpulse import _core
from weightpulse._errors import BaseMismatch, InvalidArgument
from weightpulse._modules import adapters
from weightpulse._modules.checkpoint_names import saved_views
from weightpulse._modules.live import walk
from weightpulse._tensors.borrowed import Borrowed
from weightpulse._tracing.saving import Untraceable
from weightpulse._tracing.views import Tensors, Views

_WRAPPERS = re.compile(r".*\b(base_layer|original_module)\.")


def base_digests(
    model: Any, tensors: Tensors, adapter: Views, whole: Callable[[Any], Any] = lambda each: each
) -> list[str]:
    """Return the digest of the base's checkpoint when it is rounded to BF16, and to F16.

    Two ends may load one checkpoint at different precisions, and then agree on one of these.
    Tensors that travel with the adapter are left out. `whole` gathers a sharded tensor.
    """
    names, sent = _base_names(model, tensors), _sent(adapter, tensors)
    memory = {plain: tensors[name] for plain, name in names.items()}
    views = Views()
    with contextlib.suppress(Untraceable):
        views = saved_views(adapters.base_of(model), memory, lambda *_: True)
    digests = {dtype: _core.RunningDigest() for dtype in ("bfloat16", "float16")}
    for name, saved in views.all_saved(memory).items():
        if sent.isdisjoint(names[box.memory] for box in saved.boxes):
            borrowed = Borrowed({name: saved.read(lambda n: whole(memory[n]))}, writable=False)
            for dtype, digest in digests.items():
                digest.add(borrowed.tensors, _core.Cast(dtype=dtype))
    return [digest.hex() for digest in digests.values()]


def refuse_trained_base(model: Any, tensors: Tensors, adapter: Views) -> None:
    sent = {id(tensors[name]) for name in _sent(adapter, tensors)}
    for name in _base_names(model, tensors).values():
        if tensors[name].requires_grad and id(tensors[name]) not in sent:
            raise InvalidArgument(
                f'tensor "{name}" is trained, but is no part of the adapter; use peft="merged"'
            )


def check_base(model: Any, tensors: Tensors, adapter: Views, wanted: list[str]) -> None:
    found = base_digests(model, tensors, adapter)
    if set(found).isdisjoint(wanted):
        raise BaseMismatch(
            f"the adapter was trained on the base model {wanted[0][:8]}, but this one is "
            f"{found[0][:8]}; load the trainer's base model"
        )


def _sent(adapter: Views, tensors: Tensors) -> set[str]:
    return {box.memory for saved in adapter.all_saved(tensors).values() for box in saved.boxes}


def _base_names(model: Any, tensors: Tensors) -> dict[str, str]:
    """Map each name that the base has without its adapter to the name in `tensors`."""
    base = adapters.base_of(model)
    start = next(prefix for prefix, module in walk(model) if module is base)
    layers = adapters.adapted_layers(base)
    own = {p: adapters.within_adapter(layer).state_dict().keys() for p, layer in layers.items()}
    names = {}
    for name in (name for name in tensors if name.startswith(start)):
        plain = name.removeprefix(start)
        prefixes = (plain[: at + 1] for at, letter in enumerate(plain) if letter == ".")
        if prefix := next(filter(layers.__contains__, prefixes), ""):
            inner, count = _WRAPPERS.subn("", plain.removeprefix(prefix))
            if not count or inner not in own[prefix]:
                continue
            plain = prefix + inner
        names[plain] = name
    return names
