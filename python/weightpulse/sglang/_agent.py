"""How SGLang loads, and when it may not."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from sglang.srt.layers.quantization.base_config import QuantizeMethodBase
from sglang.srt.layers.quantization.compressed_tensors.schemes import compressed_tensors_scheme
from sglang.srt.model_loader import loader
from sglang.srt.model_loader.utils import set_default_torch_dtype
from sglang.srt.runtime_context import get_exec, get_memory, get_model, get_parallel

from weightpulse._engines.fit import Fit
from weightpulse._engines.model import NamedTensors
from weightpulse._errors import Conflict, InvalidArgument, IoError, UnsupportedFormat
from weightpulse._hooks import sglang as _checked  # noqa: F401
from weightpulse._servers.agent import Agent, Reply
from weightpulse._tracing.state import storages_of


class SglangAgent(Agent):
    def __init__(self, manager: Any) -> None:
        self._manager, self._runner = manager, manager.tp_worker.model_runner
        self._refusal = manager._weight_update_error
        config, offload = self._runner.model_config, get_exec().offload
        is_dummy = get_model().load_format == "dummy"
        super().__init__(
            self._runner.model, None if is_dummy else config.model_path, config.hf_config
        )
        self.is_offloaded = offload.cpu_offload_gb > 0 or offload.offload_group_size > 0
        self.is_converted = config.quantization is not None
        self.has_graphs = self._runner.decode_cuda_graph_runner is not None

    def answer(self, method: str, request: str) -> Reply:
        with self._runner.weight_updater.weight_scope():
            return super().answer(method, request)

    def check(self) -> None:
        if get_exec().moe.enable_eplb:
            raise InvalidArgument("expert load balancing moves weights about; start without it")
        # A pipeline stage forwards a request only after handling it, so stages cannot join one
        # collective.
        if get_parallel().pp_size > 1:
            raise InvalidArgument("with pipeline parallelism, reload a synced folder instead")
        if refusal := self._refusal("weightpulse"):
            raise InvalidArgument(refusal)
        if "weights" in self._manager.offload_tags:
            raise Conflict("the server has released its weights; resume them first")
        if store := self._lasting_kv_store():
            raise InvalidArgument(
                f"{store} cannot be cleared, so new weights would run on the old weights' "
                "prefixes; start the server without it"
            )

    def facts(self) -> Reply:
        scheduler = self._manager.scheduler
        return {
            "has_external_cache": scheduler.enable_hicache_storage or scheduler.enable_lmcache,
            "stays_paused": scheduler.pause_state.paused and bool(self._manager.offload_tags),
        }

    def check_reload(self, fit: Fit) -> None:
        if not fit.found.untraced:
            return
        advice = "; restart the server from a synced folder for each version"
        if name := min(fit.lacking.untraced, default=None):
            raise UnsupportedFormat(
                f'a reload would repack "{name}", which the stream lacks{advice}'
            )
        # The trace's tensors have no elements, so a loader that reads one fails only there.
        faults = {n: e for n, e in fit.found.failed.items() if "meta" not in str(e).lower()}
        loaded = fit.found.written.keys() | fit.lacking.written.keys()
        for layer, method in self.post_processors():
            own = [each for each in layer.parameters(recurse=False) if each.dim() > 1]
            missed = [each for each in own if storages_of([each]) - loaded]
            if faults and missed and not _can_be_reloaded(layer, method, missed):
                name, error = next(iter(faults.items()))
                raise UnsupportedFormat(
                    f'SGLang cannot load "{name}" again once it has packed it ({error!r}){advice}'
                )

    def load_some(self, tensors: NamedTensors) -> None:
        with set_default_torch_dtype(self._runner.model_config.dtype):
            super().load_some(tensors)

    def load_all(self, tensors: NamedTensors) -> None:
        updater = self._runner.weight_updater
        with self._without_omitted_layers():
            updater.begin_weight_update()
        with set_default_torch_dtype(self._runner.model_config.dtype):
            device = torch.device(self._runner.device)
            loader.DefaultModelLoader.load_weights_only(self.module, tensors, device)
            with self._without_omitted_layers():
                if error := updater.end_weight_update(run_post_load=False):
                    raise IoError(error)

    def post_processors(self) -> Iterable[tuple[Any, Any]]:
        return loader._modules_with_quant_method(self.module)  # type: ignore[no-any-return]

    def sealed_layers(self) -> Iterable[torch.nn.Module]:
        return [m for m in self.module.modules() if getattr(m, "_direct_weight_update_error", None)]

    @contextlib.contextmanager
    def _without_omitted_layers(self) -> Iterator[None]:
        """SGLang unpacks and packs each layer that has a `quant_method`, loaded or not."""
        hidden = [
            (layer, method)
            for layer, method in self.post_processors()
            if storages_of(layer.parameters(recurse=False)) & self.omitted
        ]
        for layer, _ in hidden:
            layer.quant_method = None
        try:
            yield
        finally:
            for layer, method in hidden:
                layer.quant_method = method

    def _lasting_kv_store(self) -> str | None:
        """Name the KV store that cannot be cleared, if there is one.

        SGLang reports every store as cleared, even one whose `clear` does nothing.
        """
        scheduler, memory = self._manager.scheduler, get_memory()
        if memory.enable_flexkv or memory.radix_cache_backend == "flexkv":
            return "FlexKV"
        if not scheduler.enable_hicache_storage:
            return None
        kind = type(scheduler.tree_cache.cache_controller.storage_backend)
        return None if kind.clear.__code__.co_names else kind.__name__


def _can_be_reloaded(layer: Any, method: Any, parameters: list[torch.nn.Parameter]) -> bool:
    """Whether a packed layer can be loaded again.

    The layer needs its own step that unpacks it. That step gives no parameter a `weight_loader`, so
    each must still have one.
    """
    restore = getattr(
        type(getattr(layer, "scheme", None) or method), "restore_weights_before_loading", None
    )
    inherited = (
        None,
        QuantizeMethodBase.restore_weights_before_loading,
        compressed_tensors_scheme.CompressedTensorsMoEScheme.restore_weights_before_loading,
    )
    return restore not in inherited and all(hasattr(each, "weight_loader") for each in parameters)
