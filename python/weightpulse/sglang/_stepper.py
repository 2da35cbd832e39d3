"""How SGLang's scheduler stops between two steps, and keeps its caches apart by version."""

import json
import zlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from sglang.srt.managers import io_struct
from sglang.srt.managers.mm_schedule import clear_mm_embedding_cache
from sglang.srt.managers.scheduler_components.pause_state import PauseState
from sglang.srt.runtime_context import get_serving

from weightpulse._errors import IoError
from weightpulse._hooks.check import replaced
from weightpulse._servers.replies import error_reply
from weightpulse._servers.stepper import Replies, Stepper

if TYPE_CHECKING:
    from weightpulse.sglang._agent import SglangAgent

PREFIX = "weightpulse_"
Stock = Callable[[], Any]


class _PausedOrHeld(PauseState):  # type: ignore[misc]
    def __init__(self, stepper: Stepper) -> None:
        super().__init__()
        self._stepper = stepper

    @property
    def is_paused_by_owner(self) -> bool:
        return bool(super().paused)

    @property
    def paused(self) -> bool:
        return self._stepper.is_held or self.is_paused_by_owner

    def may_launch(self) -> bool:
        return not self._stepper.is_held and super().may_launch()


class SglangStepper(Stepper):
    """The methods that take `stock` stand around the scheduler's own, which it calls."""

    def __init__(self, scheduler: Any) -> None:
        super().__init__()
        self._scheduler = scheduler
        self._pause_state = scheduler.pause_state = _PausedOrHeld(self)
        self._agent: SglangAgent | None = None
        self._label = ""
        self._results_before_label = 0

    def take_request(self, stock: Stock, request: Any) -> Any:
        """`get_weights_by_name` alone reaches every scheduler without waiting for its requests.

        It returns a list of numbers, so the reply goes as one number for each byte.
        """
        method, _, text = request.name.partition(":")
        if not method.startswith(PREFIX):
            return stock()
        try:
            replies = self.answer(method.removeprefix(PREFIX), text)
        except Exception as error:
            replies = [error_reply(error)]
        packed = zlib.compress(json.dumps([get_serving().weight_version, replies]).encode(), 1)
        return io_struct.GetWeightsByNameReqOutput(parameter=list(packed))

    def enqueue(self, stock: Stock, request: Any, *_: Any) -> Any:
        self.check_may_serve()
        self._salt_request(request)
        return stock()

    def run_batch(self, stock: Stock, *_: Any) -> Any:
        self.timer.before_step()
        return stock()

    def process_result(self, stock: Stock, *_: Any) -> Any:
        result = stock()
        if self._results_before_label:
            self._results_before_label -= 1
            self._apply_label()
        self.timer.after_step()
        return result

    def move_memory(self, stock: Stock, _request: Any) -> Any:
        if not self._agent:
            return stock()
        self._agent.lend_memory(True)
        try:
            return stock()
        finally:
            self._agent.lend_memory(is_lent := "weights" in self._offloaded())
            if is_lent:
                self.note_overwrite()

    def overwrite(self, stock: Stock, _request: Any) -> Any:
        try:
            return stock()
        finally:
            self.note_overwrite()

    def ask_ranks(self, method: str, request: str) -> Replies:
        if not self._agent:
            from weightpulse.sglang._agent import SglangAgent

            self._agent = SglangAgent(self._scheduler.weight_updater)
        return [self._agent.answer(method, request)]

    def finish_steps(self, keeps_kv: bool) -> None:
        if torch.accelerator.is_available():
            torch.accelerator.synchronize()
        if len(self._scheduler.inflight_steps):
            self.timer.after_step()

    def running(self) -> list[Any]:
        scheduler = self._scheduler
        if self._pause_state.is_paused_by_owner:
            return []
        return [*scheduler.running_reqs, *scheduler.prefill_launched_reqs]

    def progress(self, request: Any) -> int | None:
        if request.finished() or self._pause_state.is_paused_by_owner:
            return None
        return len(request.output_ids)

    def clear_caches(self, keeps_kv: bool) -> bool:
        scheduler = self._scheduler
        if keeps_kv:
            clear_mm_embedding_cache()
            return False
        if "kv_cache" in self._offloaded():
            return False
        was_paused = self._pause_state.is_paused_by_owner
        # Retracted requests queue again, and a full queue would abort them.
        with replaced(scheduler, "max_queued_requests", None):
            scheduler.pause_generation(io_struct.PauseGenerationReqInput(mode="retract"))
        try:
            # A flush fails while grammars compile or KV is in transit. A new salt then does.
            is_cleared = bool(scheduler.flush_cache(empty_cache=False))
            clear_mm_embedding_cache()
            if get_serving().enable_streaming_session and not is_cleared:
                raise IoError("the engine is busy, so its sessions' KV could not be cleared")
            if scheduler.enable_hicache_storage or scheduler.enable_lmcache:
                if not is_cleared:
                    raise IoError("the KV store is busy, so it could not be cleared")
                scheduler.tree_cache.clear_storage_backend()
            return is_cleared
        finally:
            if not was_paused:
                resume = io_struct.ContinueGenerationReqInput(torch_empty_cache=False)
                scheduler.continue_generation(resume)

    def set_label(self, label: str) -> None:
        """With overlap, the old weights have made the tokens of the steps that are under way."""
        self._label, self._results_before_label = label, len(self._scheduler.inflight_steps)
        self._apply_label()
        for request in self._scheduler.waiting_queue:
            self._salt_request(request)

    def _apply_label(self) -> None:
        if not self._results_before_label:
            self._scheduler.record_weight_version_change(new_version=self._label)

    def _salt_request(self, request: Any) -> None:
        if not request.kv.holds_kv:
            request.extra_key = self.salted(request.extra_key)

    def _offloaded(self) -> Any:
        return self._scheduler.weight_updater.offload_tags
