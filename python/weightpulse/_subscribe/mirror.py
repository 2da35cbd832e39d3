"""The core's Mirror, for whatever a worker passes: a module or a mapping."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from weightpulse import _core
from weightpulse._errors import InvalidArgument
from weightpulse._tensors.borrowed import Model, TensorSpec, Transform, is_module, is_torch
from weightpulse._tensors.target import Target

if TYPE_CHECKING:
    from weightpulse._modules.target import ModuleTarget


class WeightsMirror:
    """Gives the core a worker's memory. `target` is the weights as last fitted to the stream."""

    def __init__(self, weights: Model, transform: Transform | None = None) -> None:
        self._module: ModuleTarget | None = None
        self._places: object = None
        self._is_state_dict = hasattr(weights, "_metadata")
        if is_module(weights):
            from weightpulse._modules.target import ModuleTarget

            self._module = ModuleTarget(weights, transform)
        self._given = self.target = Target({} if self._module else weights, transform)

    def before_fetch(self) -> None:
        self._given.check_in_place()
        self.target.join_streams()

    def check_unmoved(self, target: Target) -> None:
        self._given.check_in_place()
        if self._module and (target is not self.target or self.has_moved()):
            raise InvalidArgument(
                "the module's tensors have moved in memory since this was fetched; fetch again"
            )

    def attach(self, tensors: list[dict[str, Any]], views: bytes) -> list[TensorSpec]:
        wanted = {each["name"]: each for each in tensors}
        self.target, weights = self._given, self._given.weights
        if self._module:
            self.target = self._module.fit(wanted, views)
            self._places = self._module.places()
        elif len(views) > 2 and weights and all(map(is_torch, weights.values())):
            from weightpulse._modules.target import fit_mapping

            self.target = fit_mapping(weights, wanted, views, self._is_state_dict) or self._given
        self.target.join_streams()
        return self.target.tensors

    def has_moved(self) -> bool:
        return self._module is not None and self._module.places() != self._places

    def read_back(self) -> list[str]:
        return self.target.read_back()

    def stage(self, names: list[str], _update: _core.Update | None) -> Callable[[], None] | None:
        target = self.target
        pass_on = target.stage(names)
        if not self._module and target is self._given:
            return pass_on

        # The closure holds `target`, and so keeps alive the memory that the update writes to.
        def write() -> None:
            if pass_on:
                pass_on()
            if self._module and target is not self.target:
                self.check_unmoved(target)

        return write
