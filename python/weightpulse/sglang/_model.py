"""How SGLang loads and post-processes a model."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from sglang.srt.model_loader import loader

from weightpulse import _core
from weightpulse._engines.model import (
    Listed,
    Placements,
    Shadow,
    TracedModel,
    recorded_blueprint,
)
from weightpulse._hooks import sglang as _checked  # noqa: F401
from weightpulse._tracing.blueprint import Blueprint

Result = TypeVar("Result")


class SglangModel(TracedModel):
    def blueprint(self) -> Blueprint:
        return recorded_blueprint(self.module)

    def post_processors(self, module: torch.nn.Module) -> Iterable[tuple[Any, Any]]:
        return loader._modules_with_quant_method(module)  # type: ignore[no-any-return]

    def sealed_layers(self) -> Iterable[torch.nn.Module]:
        return [m for m in self.module.modules() if getattr(m, "_direct_weight_update_error", None)]


class SglangDraft(SglangModel):
    """A draft model loads under settings of its own, which SGLang sets for the whole process.

    So its layers are built on the engine's thread, between two steps.
    """

    def __init__(self, runner: Any, on_engine_thread: Callable[..., Any]) -> None:
        super().__init__(runner.model)
        self.dtype = runner.model_config.dtype
        self._scope, self._on_engine_thread = runner.weight_updater.weight_scope, on_engine_thread

    def place(self, tensors: Listed, started_from: Listed) -> Placements:
        return self._in_scope(super().place, tensors, started_from)

    def build(self, number: int, whole: _core.WholeTensors) -> Shadow:
        shadow = self._in_scope(super().build, number, whole)
        self.devices.join_streams()
        return shadow

    def write(self, names: list[str], whole: _core.WholeTensors) -> None:
        self._in_scope(super().write, names, whole)

    def _in_scope(self, work: Callable[..., Result], *arguments: object) -> Result:
        def scoped() -> Result:
            with self._scope():
                return work(*arguments)

        return self._on_engine_thread(scoped)  # type: ignore[no-any-return]
