"""A LoRA adapter that vLLM has loaded, as a model of one layer that is built aside."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from vllm.lora import request, utils

from weightpulse import _core
from weightpulse._devices.bits import as_integers
from weightpulse._engines.model import Listed, PlacedModel, Placements, Shadow, read_tensors
from weightpulse._engines.survey import LiveBox
from weightpulse._errors import InvalidArgument, SchemaMismatch
from weightpulse._tensors.borrowed import Borrowed
from weightpulse._tracing.parts import Parts, spelt


class LoraAdapter(PlacedModel):
    """The adapter that was loaded under `name`. `folder` is the checkpoint that it came from."""

    def __init__(self, runner: Any, name: str, on_engine_thread: Callable[..., Any]) -> None:
        super().__init__(())
        self._loader: Any = getattr(runner, "lora_manager", None)
        self._name, self._on_engine_thread = name, on_engine_thread
        self._manager: Any = self._loader and self._loader._adapter_manager
        self._live: Any = None
        self.folder = Path(utils.get_adapter_absolute_path(self._request().lora_path))

    def place(self, tensors: Listed, started_from: Listed) -> Placements:
        shapes, wanted = ({t["name"]: t["shape"] for t in each} for each in (tensors, started_from))
        for name in sorted(shapes.keys() | wanted.keys()):
            if shapes.get(name) != wanted.get(name):
                raise SchemaMismatch(
                    f'tensor "{name}" is {shapes.get(name, "missing")} in the stream, but '
                    f'{wanted.get(name, "missing")} in the adapter "{self._name}"'
                )
        self._on_engine_thread(self._pin)
        self._names = [*shapes]
        self._config = json.loads((self.folder / "adapter_config.json").read_bytes())
        return Placements([], [], needs_proof=True, layers=[self._names])

    def has_moved(self) -> bool:
        return self._live is not self._manager.list_adapters().get(self._request().lora_int_id)

    def build(self, number: int, whole: _core.WholeTensors) -> Shadow:
        first = self._request()
        fresh = self._loader._load_adapter(
            request._TensorLoRARequest(
                first.lora_name,
                first.lora_int_id,
                first.lora_path,
                is_3d_lora_weight=first.is_3d_lora_weight,
                _peft_config=self._config,
                _lora_tensors=dict(read_tensors(self._names, whole)),
            )
        )
        self._manager._create_merged_loras_inplace(fresh)
        live = _tensors_of(self._live)
        boxes = [self._describe(LiveBox(name, (0,) * t.dim(), t)) for name, t in live.items()]
        return Shadow(Borrowed(_tensors_of(fresh), writable=False), boxes)

    def load(self, names: list[str], whole: _core.WholeTensors, is_complete: bool) -> None:
        self.refresh()

    @torch.inference_mode()
    def refresh(self) -> None:
        """vLLM copies an adapter into a slot of its kernels' buffers when it activates it."""
        if self._manager.deactivate_adapter(self._live.id):
            self._manager.activate_adapter(self._live.id)

    def _request(self) -> Any:
        requests = getattr(self._loader, "_weightpulse_requests", {})
        if self._name not in requests:
            raise InvalidArgument(
                f'the server has no LoRA adapter "{self._name}"; start it with --enable-lora and '
                f"--lora-modules {self._name}=FOLDER, where FOLDER has a version of the stream"
            )
        return requests[self._name]

    def _pin(self) -> None:
        """vLLM would load an adapter that it has evicted from its folder again."""
        first = self._request()
        if first.lora_int_id not in self._manager.list_adapters():
            self._loader.add_adapter(first)
        self._manager._pin_lora_in_cpu_cache(first.lora_int_id)
        self._live = self._manager.list_adapters()[first.lora_int_id]


def _tensors_of(adapter: Any) -> dict[str, torch.Tensor]:
    holder = torch.nn.Module()
    holder.adapter = adapter
    found = Parts(holder, ["vllm.lora."]).tensors(holder)
    return {spelt(path): as_integers(tensor) for path, tensor in found.items()}
