"""A callback for the Trainer of transformers, and for those of TRL that build on it."""

import collections
import statistics
import tempfile
import time
from typing import Any

import torch
from transformers import TrainerCallback
from transformers.trainer_callback import CallbackHandler

from weightpulse._api.publisher import Published, Publisher, knows_bytes
from weightpulse._api.store import Location
from weightpulse._errors import InvalidArgument
from weightpulse._hooks import transformers as _checked  # noqa: F401
from weightpulse.torch import ShardedPublisher
from weightpulse.torch._group import Group

__all__ = ["PublishCallback"]


class _Figures:
    """Collects each step's figures, and adds their means to the Trainer's next log."""

    def __init__(self) -> None:
        self.steps: list[dict[str, float]] = []
        self.unsized: collections.deque[Published] = collections.deque()

    def add_to(self, state: Any, logs: Any) -> None:
        if self.steps and "loss" in (logs or {}):
            means = {
                f"weightpulse/{name}": statistics.fmean(step[name] for step in self.steps)
                for name in self.steps[0]
            }
            # A step that is still being coded counts in the next log, so that none waits for it.
            sizes = []
            while self.unsized and knows_bytes(self.unsized[0]):
                sizes.append(self.unsized.popleft().bytes)
            if sizes:
                means["weightpulse/bytes"] = statistics.fmean(sizes)
            logs.update(means)
            state.log_history[-1].update(means)
            self.steps.clear()


class PublishCallback(TrainerCallback):  # type: ignore[misc]
    """Publishes the model when training starts, every `every` steps, and at the end.

    The config and tokenizer travel with it. Under FSDP2 or ZeRO-3 each rank sends its own share.
    `options` go to the publisher, and `published` is the result of the last step.
    The Trainer's logs get `weightpulse/bytes`, `/sparsity` and `/stall_seconds`.
    """

    def __init__(self, url: Location, *, every: int = 1, **options: Any) -> None:
        if every < 1:
            raise InvalidArgument(f"every must be at least 1, not {every}")
        self._url = url
        self._every = every
        self._options = options
        self._publisher: Publisher | ShardedPublisher | None = None
        self._figures = _Figures()
        self.published: Published | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self._start(parts["model"], parts.get("processing_class"))
        self._publish(parts["model"], state.global_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if state.global_step % self._every == 0:
            started = time.perf_counter()
            self._publish(parts["model"], state.global_step)
            if done := self.published:
                # Only the first rank learns a size without asking the store.
                if state.is_world_process_zero or knows_bytes(done):
                    self._figures.unsized.append(done)
                self._figures.steps.append(
                    {
                        "sparsity": 1 - done.changed / max(1, done.elements),
                        "stall_seconds": time.perf_counter() - started,
                    }
                )

    def on_train_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        # The best checkpoint may have been loaded since the last step.
        if args.load_best_model_at_end or state.global_step % self._every != 0:
            self._publish(parts["model"], state.global_step)
        self._close()

    def _start(self, model: Any, processor: Any) -> None:
        in_ranks = Group(None).size > 1 or any(hasattr(p, "ds_id") for p in model.parameters())
        self._files, options = tempfile.TemporaryDirectory(), dict(self._options)
        if hasattr(processor, "save_pretrained") and "files" not in options:
            Group(None).together(lambda: processor.save_pretrained(self._files.name))
            options["files"] = self._files.name
        if in_ranks:
            self._publisher = ShardedPublisher(self._url, **options)
        else:
            options.pop("check_replicas", None)
            self._publisher = Publisher(self._url, **options)

    def _close(self) -> None:
        publisher, self._publisher = self._publisher, None
        if publisher:
            publisher.close()
            self._files.cleanup()

    def _publish(self, model: torch.nn.Module, step: int) -> None:
        if self._publisher:
            self.published = self._publisher.publish(model, step)


def _log_with_figures(
    handler: Any, args: Any, state: Any, control: Any, logs: Any, **more: Any
) -> Any:
    """Add the figures before any callback sees the logs.

    The Trainer calls W&B's callback before the user's, so our own `on_log` would come too late.
    """
    for callback in handler.callbacks:
        if isinstance(callback, PublishCallback):
            callback._figures.add_to(state, logs)
    return _STOCK_ON_LOG(handler, args, state, control, logs, **more)


_STOCK_ON_LOG = CallbackHandler.on_log
CallbackHandler.on_log = _log_with_figures
