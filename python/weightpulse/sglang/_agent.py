"""How SGLang reloads, and when it may not."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from sglang.srt.layers.quantization.base_config import QuantizeMethodBase
from sglang.srt.layers.quantization.compressed_tensors.schemes import compressed_tensors_scheme
from sglang.srt.model_loader import loader
from sglang.srt.model_loader.utils import set_default_torch_dtype
from sglang.srt.runtime_context import (
    get_disagg,
    get_exec,
    get_memory,
    get_model,
    get_parallel,
    get_serving,
    is_control_broadcast_local,
)

from weightpulse._engines.draft import DRAFT_PREFIX
from weightpulse._engines.fit import Fit
from weightpulse._engines.model import NamedTensors
from weightpulse._errors import Conflict, InvalidArgument, IoError, UnsupportedFormat
from weightpulse._servers.agent import Agent
from weightpulse._servers.replies import Reply
from weightpulse._servers.settings import server_settings
from weightpulse._tracing.state import storages_of
from weightpulse.sglang._model import SglangDraft, SglangModel


class SglangAgent(Agent, SglangModel):
    def __init__(self, manager: Any) -> None:
        self._manager, self._runner = manager, manager.tp_worker.model_runner
        self._refusal = manager._weight_update_error
        config, offload = self._runner.model_config, get_exec().offload
        is_dummy = get_model().load_format == "dummy"
        super().__init__(
            self._runner.model, None if is_dummy else config.model_path, config.hf_config
        )
        self.is_offloaded = offload.cpu_offload_gb > 0 or offload.offload_group_size > 0
        self.dtype = config.dtype
        self.has_graphs = self._runner.decode_cuda_graph_runner is not None
        for _, runner in (
            manager.draft_worker.weight_update_runners() if manager.draft_worker else ()
        ):
            draft = SglangDraft(runner, self.on_engine_thread)
            draft.has_graphs = self.has_graphs
            draft.prefix = (
                "" if runner.model_config.model_path == config.model_path else DRAFT_PREFIX
            )
            self.drafts = [*self.drafts, draft]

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
        if is_control_broadcast_local():
            raise InvalidArgument(
                "with a local control broadcast, the ranks cannot agree on a step; start without it"
            )
        keeps_kv = server_settings().get("kv_cache") == "keep"
        if keeps_kv and get_serving().enable_streaming_session:
            raise InvalidArgument(
                'a streaming session would reuse the KV of older weights; leave out "kv_cache"'
            )
        if keeps_kv and self._moves_kv():
            raise InvalidArgument(
                "a KV store or a peer would get the KV that requests keep from older weights; "
                'leave out "kv_cache"'
            )
        if refusal := self._refusal("weightpulse"):
            raise InvalidArgument(refusal)
        if "weights" in self._manager.offload_tags:
            raise Conflict("the server has released its weights; resume them first")
        if store := self._lasting_kv_store():
            raise InvalidArgument(
                f"{store} cannot be cleared, so new weights would run on the old weights' "
                "prefixes; start the server without it"
            )

    def check_reload(self, fit: Fit, twins: dict[torch.nn.Module, torch.nn.Module]) -> None:
        self._left_out = []
        for built, _ in self.post_processors(fit.module):
            layer: Any = twins[built]
            own = dict(built.named_parameters(recurse=False))
            if storages_of(own.values()) & self.omitted:
                self._left_out.append((layer, layer.quant_method))
                continue
            packed = [
                each
                for name, each in layer.named_parameters(recurse=False)
                if each.dim() > 1 and _form_of(each) != _form_of(own.get(name))
            ]
            if packed and not _can_be_reloaded(layer, layer.quant_method, packed):
                raise UnsupportedFormat(
                    "the model can only be updated by SGLang's own reload, which cannot load a "
                    f"{type(layer).__name__} again once it has packed it; restart the server from "
                    "a synced folder for each version"
                )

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

    @contextlib.contextmanager
    def _without_omitted_layers(self) -> Iterator[None]:
        """SGLang unpacks and packs each layer that has a `quant_method`, loaded or not."""
        for layer, _ in self._left_out:
            layer.quant_method = None
        try:
            yield
        finally:
            for layer, method in self._left_out:
                layer.quant_method = method

    def _moves_kv(self) -> bool:
        scheduler = self._manager.scheduler
        is_disaggregated = get_disagg().disaggregation_mode != "null"
        return bool(
            scheduler.enable_hicache_storage or scheduler.enable_lmcache or is_disaggregated
        )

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


def _form_of(parameter: torch.Tensor | None) -> object:
    return parameter is not None and (parameter.shape, hasattr(parameter, "weight_loader"))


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
