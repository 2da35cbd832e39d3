"""The ways in which a module may stand on the wire."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from weightpulse._modules import adapters, pretrained
from weightpulse._modules.live import Tensors, unwrapped
from weightpulse._modules.views import Views
from weightpulse._tensors.outlet import Peft


@dataclass
class Form:
    views: Views
    merger: adapters.Merger | None = None
    is_adapter: bool = False
    unties: bool = False

    def model_of(self, module: Any) -> Any:
        """The model whose config goes with it."""
        return unwrapped(module) if self.is_adapter else adapters.base_of(unwrapped(module))

    def memory(self, tensors: Tensors) -> Tensors:
        return self.merger.blanks(tensors) if self.merger else tensors


def saved_forms(
    model: Any,
    tensors: Tensors,
    peft: Peft | None,
    may_drop: Callable[[str, str], bool] = lambda *_: True,
) -> Iterator[Form]:
    """Yield what saving gives, and then the same with its tied names, as some checkpoints have."""
    if peft == "adapter":
        yield Form(adapters.adapter_views(model, tensors), is_adapter=True)
        return
    base = adapters.base_of(model)
    merger = adapters.Merger(model) if adapters.has_adapter(model) else None
    memory = merger.blanks(tensors) if merger else tensors
    # An adapter on the head or the embeddings alone sets them apart.
    unties = merger is not None and any(
        merger.computes(name) for pair in pretrained.declared_ties(base).items() for name in pair
    )
    views = pretrained.saved_views(base, memory, lambda *pair: not unties and may_drop(*pair))
    yield Form(views, merger=merger, unties=unties)
    if views.twins:
        yield Form(pretrained.saved_views(base, memory, lambda *_: False), merger=merger)
