"""Takes the place of the dense sync from TRL's trainers to their vLLM server."""

import time
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from trl.generation.vllm_client import VLLMClient

from weightpulse._api.publisher import Published, Publisher
from weightpulse._api.store import Location
from weightpulse._errors import InvalidArgument
from weightpulse._hooks import trl as _checked  # noqa: F401
from weightpulse._hooks.check import replaced
from weightpulse._publish.plan import Gathered
from weightpulse.torch._group import Group
from weightpulse.vllm import Client

__all__ = ["use"]

Trainer = TypeVar("Trainer")


def use(
    trainer: type[Trainer],
    url: Location,
    *,
    worker: Mapping[str, Any] | None = None,
    **options: Any,
) -> type[Trainer]:
    """Return a subclass of GRPOTrainer, RLOOTrainer or AsyncGRPOTrainer that syncs through `url`.

    Args:
        worker: Keywords for weightpulse.vllm.Client, such as "api_key".
        options: Keywords for Publisher. The codec is "absolute" unless `worker` has a "host_copy".

    The trainer's `published` is the result of the last sync, on the main process.
    """
    reading = {"url": url, **(worker or {})}
    writing = {"codec": "relative" if reading.get("host_copy") else "absolute", **options}
    is_asynchronous = hasattr(trainer, "_sync_weight_merged")

    class Patched(trainer):  # type: ignore[misc,valid-type]
        published: Published | None = None

        def __init__(self, *arguments: Any, **keywords: Any) -> None:
            # TRL would otherwise open an NCCL group with the server, for the sync that we replace.
            with replaced(VLLMClient, "init_communicator", lambda *_, **__: None):
                super().__init__(*arguments, **keywords)
            self._link = Group(None).together(self._connect)

        def _init_lora_sync(self, model: Any) -> bool:
            """With --enable-lora, the asynchronous trainer's adapters would bypass the stream."""
            return False

        def train(self, *arguments: Any, **keywords: Any) -> Any:
            result = super().train(*arguments, **keywords)
            if generation := getattr(self, "vllm_generation", None):
                generation.sync_weights()  # TRL syncs before it generates, so never the last step.
            return result

        def _connect(self) -> tuple[Publisher, Client] | None:
            is_main = self.accelerator.is_main_process
            if is_asynchronous:
                self.weight_transfer = None
                address = is_main and self.vllm_client.server_url
            elif getattr(self, "use_vllm", False) and self.vllm_generation.mode == "server":
                generation = self.vllm_generation
                generation.sync_weights = lambda: self._send(generation._iter_named_params())
                address = is_main and generation.vllm_client.base_url
            else:
                raise InvalidArgument(
                    "this trainer sends no weights to a server; "
                    'set use_vllm=True and vllm_mode="server", '
                    "or publish with weightpulse.transformers.PublishCallback"
                )
            return (Publisher(url, **writing), Client(address, **reading)) if is_main else None

        def _send(self, weights: Iterator[tuple[str, Any]]) -> None:
            def send() -> None:
                if not self._link:
                    for _ in weights:  # Every rank must take part in gathering each tensor.
                        pass
                    return
                publisher, client = self._link
                gathered = Gathered(weights, self.model)
                self.published = publisher.publish(gathered, self.state.global_step)
                publisher.flush()
                if is_asynchronous:
                    self.vllm_client.wait_for_server_ready()
                client.update(self.published.sequence, digest=self.published.digest)

            Group(None).together(send)

        def _sync_weight_merged(self, started: float) -> tuple[float, float, float]:
            self._send(self._streaming_iter())
            if self.accelerator.is_main_process:
                self.model_version += 1
                if self.rollout_worker:
                    self.rollout_worker.update_model_version(self.model_version)
            return started, started, time.time()

    Patched.__name__ = Patched.__qualname__ = trainer.__name__
    return Patched
