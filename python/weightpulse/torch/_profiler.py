"""The profiler, as a hook on an optimizer."""

from collections.abc import Callable
from typing import Any

import torch

from weightpulse._api.profile import Profiler
from weightpulse._errors import InvalidArgument


class OptimizerProfiler(Profiler):
    """Profiles `model` after every step of `optimizer`, gradients included, until `remove`.

    Takes the options of `Profiler`. Here `dtype` is "bfloat16" unless you say otherwise, and
    `learning_rate` is the optimizer's.
    """

    def __init__(
        self, model: torch.nn.Module, optimizer: torch.optim.Optimizer, **options: Any
    ) -> None:
        # A warm-up starts `lr` from zero, and keeps the real rate in `initial_lr`.
        rate = max(float(group.get("initial_lr", group["lr"])) for group in optimizer.param_groups)
        super().__init__(**{"dtype": "bfloat16", "learning_rate": rate, **options})
        self._model = model
        self._weights: Callable[[], object] = lambda: model
        self._step = 0
        try:
            self.add(model, self._step)
        # A model that cannot be saved or merged is measured by its state dict.
        except InvalidArgument:
            self._weights = model.state_dict
            self.add(model.state_dict(), self._step)
        self._hook = optimizer.register_step_post_hook(self._after_step)

    def remove(self) -> None:
        """Stop watching. What was measured stays."""
        self._hook.remove()

    def _after_step(self, *_: object) -> None:
        trained = [p for p in self._model.parameters() if p.requires_grad]
        nonzero = sum(int(p.grad.to_dense().count_nonzero()) for p in trained if p.grad is not None)
        elements = sum(p.numel() for p in trained)
        self._step += 1
        self.add(self._weights(), self._step, gradient_density=nonzero / max(1, elements))
