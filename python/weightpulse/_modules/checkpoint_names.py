"""Gives a module's tensors the names and layout that they have in its checkpoint."""

import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from weightpulse import _core
from weightpulse._errors import Error, SchemaMismatch
from weightpulse._modules import adapters, pretrained
from weightpulse._modules.live import unwrapped, walk
from weightpulse._tensors.borrowed import tied_groups
from weightpulse._tensors.settings import Peft, Settings
from weightpulse._tracing.saving import Untraceable, trace
from weightpulse._tracing.views import Tensors, Views

_FUSED = re.compile(r"\.experts\.(gate_up|down)_proj$")


@dataclass
class Form:
    """One way to publish a module: as it is saved, with its adapter merged, or as it is."""

    views: Views
    merger: adapters.Merger | None = None
    is_adapter: bool = False
    unties: bool = False

    def model_of(self, module: Any) -> Any:
        """Return the model whose config is published with this form."""
        return unwrapped(module) if self.is_adapter else adapters.base_of(unwrapped(module))

    def memory(self, tensors: Tensors) -> Tensors:
        return self.merger.merged_tensors(tensors) if self.merger else tensors


def choose_form(model: Any, tensors: Tensors, settings: Settings, is_anchor: bool) -> Form:
    """Prefer the form that has the shapes in the stream, and else the checkpoint's."""
    peft, found = settings.peft, {name: each["shape"] for name, each in settings.found.items()}
    live = Form(Views())
    may_be_live = bool(found) and live.views.saved_shapes(tensors) == found
    if may_be_live and adapters.has_adapter(model) and not peft:
        return live
    keeps, first = settings.cast.keeps, None
    turns = _has_turned_experts(settings.files, tensors)
    try:
        for form in saved_forms(model, tensors, peft, lambda a, b: keeps(a) == keeps(b), turns):
            first = first or form
            if not found or form.views.saved_shapes(form.memory(tensors)) == found:
                return form
    except Untraceable:
        if not may_be_live:
            raise
    if first and (is_anchor or not may_be_live or first.merger or first.is_adapter):
        return first
    raise SchemaMismatch(
        "the stream has the names of the model in memory, which engines may skip; pass "
        "anchor=True to change to the checkpoint's names, or the state_dict() to keep these"
    )


def saved_forms(
    model: Any,
    tensors: Tensors,
    peft: Peft | None,
    may_drop: Callable[[str, str], bool] = lambda *_: True,
    turns_first: bool = False,
) -> Iterator[Form]:
    """Yield the form that saving gives, then the same with the tied names that saving drops.

    Some checkpoints have those names. If experts may be transposed, each form comes both ways, and
    `turns_first` gives the order.
    """
    if peft == "adapter":
        yield Form(adapters.adapter_views(model, tensors), is_adapter=True)
        return
    base = adapters.base_of(model)
    merger = adapters.Merger(model) if adapters.has_adapter(model) else None
    memory = merger.merged_tensors(tensors) if merger else tensors
    # Merging an adapter into the head or the embeddings makes the two differ, so unties them.
    unties = merger is not None and any(
        merger.computes(name) for pair in pretrained.declared_ties(base).items() for name in pair
    )
    for turns in (turns_first, not turns_first) if _may_turn_experts(base) else (False,):
        views = saved_views(base, memory, lambda *pair: not unties and may_drop(*pair), turns)
        yield Form(views, merger=merger, unties=unties)
        if views.tied:
            yield Form(saved_views(base, memory, lambda *_: False, turns), merger=merger)


def _may_turn_experts(model: Any) -> bool:
    """Whether transformers loads the model's experts from either orientation.

    It then saves them as they lie in memory, while engines take only the release's orientation.
    """
    if not pretrained.is_transformer(model):
        return False
    from transformers.conversion_mapping import get_model_conversion_mapping

    conversions = get_model_conversion_mapping(model)
    operations = [op for each in conversions for op in getattr(each, "operations", ())]
    return any(getattr(each, "check_dims", False) for each in operations)


def _has_turned_experts(release: Path | None, tensors: Tensors) -> bool:
    """Whether the checkpoint in `release` has some fused experts of `tensors` transposed."""
    fused = {name: tuple(t.shape) for name, t in tensors.items() if _FUSED.search(name)}
    if not (release and fused):
        return False
    try:
        listed = _core.list_checkpoint(release)
    except Error:
        return False  # The folder may hold only a tokenizer.
    ends = {name.split(".", 1)[1]: shape for name, shape in fused.items()}
    return any(
        ends.get(each["name"].split(".", 1)[-1], each["shape"]) != each["shape"] for each in listed
    )


def saved_views(
    model: Any, tensors: Tensors, may_drop: Callable[[str, str], bool], turns_experts: bool = False
) -> Views:
    """Return the checkpoint's views. A tied name is left out if `may_drop` allows its pair."""
    if not pretrained.is_transformer(model):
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
    tied: dict[str, str] = {}
    for group in tied_groups(tensors):
        if len(group) == 1:
            continue
        names = sorted(group)
        spare = [name for name in names if any(re.search(each, name) for each in patterns)]
        first = next((name for name in names if name not in spare), names[-1])
        tied |= {name: first for name in spare if name != first and may_drop(name, first)}
    unsaved = {*tied, *(model._keys_to_ignore_on_save or ())}

    def convert(given: Tensors) -> Tensors:
        saved = {name: tensor for name, tensor in given.items() if name not in unsaved}
        # Before version 5, transformers saves tensors as they are.
        revert = getattr(
            sys.modules["transformers.modeling_utils"], "revert_weight_conversion", None
        )
        saved = dict(revert(model, saved)) if revert else saved
        turned = {n: t.mT for n, t in saved.items() if turns_experts and _FUSED.search(n)}
        return saved | turned

    views = trace(tensors, convert)
    views.tied = tied
    return views
