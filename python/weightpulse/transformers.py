"""A callback for the Trainer of transformers, and for those of TRL that build on it."""

import copy
import tempfile
from typing import Any

import torch
from transformers import TrainerCallback

from weightpulse import _core
from weightpulse._api.publisher import Published, Publisher
from weightpulse._api.store import Location
from weightpulse._errors import InvalidArgument
from weightpulse._tensors.borrowed import dtype_name
from weightpulse.torch import ShardedPublisher
from weightpulse.torch._group import Group

__all__ = ["PublishCallback"]


class PublishCallback(TrainerCallback):  # type: ignore[misc]
    """Publishes the model's state dict when training starts, every `every` steps, and at the end.

    The config and tokenizer travel with it. Under FSDP2 each rank sends its own share.
    `options` go to the publisher, and `published` tells what the last step came to.
    """

    def __init__(self, url: Location, *, every: int = 1, **options: Any) -> None:
        if every < 1:
            raise InvalidArgument(f"every must be at least 1, not {every}")
        self._url = url
        self._every = every
        self._options = options
        self._publisher: Publisher | ShardedPublisher | None = None
        self.published: Published | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        model = parts["model"]
        if any(hasattr(parameter, "ds_id") for parameter in model.parameters()):
            raise InvalidArgument(
                "ZeRO-3 hides the weights from a callback; use FSDP2, or weightpulse.trl"
            )
        self._files = tempfile.TemporaryDirectory()
        processor, dtype = parts.get("processing_class"), self._options.get("dtype")
        Group(None).together(lambda: _save_side_files(model, processor, dtype, self._files.name))
        options = {"files": self._files.name, **self._options}
        if Group(None).size == 1:
            self._publisher = Publisher(self._url, **options)
        else:
            options.pop("diff_on_device", None)  # Ranks compare on the host.
            self._publisher = ShardedPublisher(self._url, **options)
        self._publish(model, state.global_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if state.global_step % self._every == 0:
            self._publish(parts["model"], state.global_step)

    def on_train_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        # The best checkpoint may have been loaded since the last step.
        if args.load_best_model_at_end or state.global_step % self._every != 0:
            self._publish(parts["model"], state.global_step)
        publisher, self._publisher = self._publisher, None
        if publisher:
            publisher.close()
            self._files.cleanup()

    def _publish(self, model: torch.nn.Module, step: int) -> None:
        if self._publisher:
            weights = {name.replace("_orig_mod.", ""): t for name, t in model.state_dict().items()}
            self.published = self._publisher.publish(weights, step)


def _save_side_files(model: Any, processor: Any, dtype: object, folder: str) -> None:
    config = copy.deepcopy(getattr(model, "config", None))
    if config is not None and hasattr(config, "save_pretrained"):
        config.architectures = config.architectures or [type(model).__name__.removeprefix("FSDP")]
        if dtype is not None and model.dtype == torch.float32:
            config.dtype = _core.framework_dtype(dtype_name(dtype))
    for part in (config, getattr(model, "generation_config", None), processor):
        if part is not None and hasattr(part, "save_pretrained"):
            part.save_pretrained(folder)
