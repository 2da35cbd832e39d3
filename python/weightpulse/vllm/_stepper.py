"""How vLLM's engine core stops between two steps, and keeps its caches apart by version."""

import collections
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from vllm.config import ParallelConfig
from vllm.v1.core.sched.interface import PauseState

from weightpulse._errors import IoError
from weightpulse._hooks import vllm as _checked  # noqa: F401
from weightpulse._hooks.check import replaced, wrap
from weightpulse._servers.stepper import Replies, Stepper
from weightpulse.vllm._connectors import lasting_kinds

_OVERWRITING_METHODS = ("reload_weights", "update_weights")


class VllmStepper(Stepper):
    def __init__(self, core: Any) -> None:
        super().__init__()
        self._core, self._scheduler = core, core.scheduler
        core.weightpulse = self.answer
        wrap(core, "has_work", lambda stock: not self.is_held and stock())
        # A busy engine does not look for work again between its last call and its next step.
        wrap(core, "_process_engine_step", lambda stock: not self.is_held and stock())
        wrap(core, "step_fn", self._step)
        wrap(core, "preprocess_add_request", self._preprocess)
        wrap(core, "collective_rpc", self._collective_rpc)
        wrap(core.model_executor, "sleep", self._sleep)
        wrap(*self._prefix_look_up(), self._look_up_prefix)

    def ask_ranks(self, method: str, request: str) -> Replies:
        executor = self._core.model_executor
        return list(executor.collective_rpc(f"weightpulse_{method}", args=(request,)))

    def finish_steps(self, keeps_kv: bool) -> None:
        """A cache can be cleared only once its connectors have let go of their blocks."""
        core = self._core
        with replaced(self._scheduler, "_pause_state", PauseState.PAUSED_ALL):
            while core.batch_queue or (not keeps_kv and self._scheduler.has_requests()):
                outputs, _ = core.step_fn()
                for output in (outputs or {}).items():
                    core.output_queue.put_nowait(output)

    def running(self) -> list[Any]:
        return [] if self._core.is_scheduler_paused() else list(self._scheduler.running)

    def progress(self, request: Any) -> int | None:
        has_stopped = request.is_finished() or self._core.is_scheduler_paused()
        return None if has_stopped else int(request.num_output_tokens)

    def clear_caches(self, keeps_kv: bool) -> bool:
        scheduler = self._scheduler
        is_cleared = not keeps_kv and self._clear_kv()
        if self._takes_media():
            # A request that still reads encoded media cannot keep them, so it starts again.
            reads_media = scheduler.encoder_cache_manager.get_cached_input_ids
            for request in list(filter(reads_media, scheduler.running)):
                scheduler.running.remove(request)
                self._preempt(request)
            scheduler.reset_encoder_cache()
            self._core.model_executor.reset_encoder_cache()
        return is_cleared

    def write(self, request: str, holds_kv: bool) -> Replies:
        """A complete load may borrow the memory of a KV cache that holds nothing."""
        was_reclaimable = self._core._kv_cache_reclaimable
        self._core._set_kv_cache_reclaimable(was_reclaimable or not holds_kv)
        try:
            return super().write(request, holds_kv)
        finally:
            self._core._set_kv_cache_reclaimable(was_reclaimable)

    def set_label(self, label: str) -> None:
        self._core.set_weight_version(label)

    def _prefix_look_up(self) -> tuple[Any, str]:
        return self._scheduler, "_get_local_prefix_cache_hit"

    def _takes_media(self) -> bool:
        return bool(self._core.vllm_config.model_config.supports_multimodal_inputs)

    def _preempt(self, request: Any) -> None:
        self._scheduler._preempt_request(request, time.monotonic(), drop_stale_output=True)

    def _clear_kv(self) -> bool:
        """A waiting request may hold KV, as while more comes from a peer. A new salt then does."""
        try:
            if self._scheduler.reset_prefix_cache(True, True):
                return True
        except RuntimeError:
            if not lasting_kinds(self._scheduler.connector):
                return False
        raise IoError("the KV connector could not clear its cache")

    def _step(self, stock: Any) -> Any:
        self.timer.before_step()
        result = stock()
        self.timer.after_step()
        return result

    def _preprocess(self, stock: Any, request: Any) -> Any:
        """Salt on the input thread, which then hashes the prompt."""
        request.cache_salt, request.block_hashes = self.salted(request.cache_salt), None
        return stock(request)

    def _look_up_prefix(self, stock: Any, request: Any, *arguments: Any) -> Any:
        """A request may have waited, or been preempted, since the last commit."""
        if (salt := self.salted(request.cache_salt)) != request.cache_salt:
            request.cache_salt = salt
            request.block_hashes.clear()
            request.update_block_hashes()
        return stock(request, *arguments)

    def _collective_rpc(self, stock: Any, method: Any, *arguments: Any, **keywords: Any) -> Any:
        if method in _OVERWRITING_METHODS:
            self.note_overwrite()
        return stock(method, *arguments, **keywords)

    def _sleep(self, stock: Any, level: int = 1) -> Any:
        if level > 1:
            self.note_overwrite()
        return stock(level)


class LockstepStepper(VllmStepper):
    """Data-parallel engines of an MoE model meet in each step, so none may stop alone.

    They already tell each other, every few steps, whether they have work. At those steps they
    also find out whether all of them have been asked to stop.
    """

    def __init__(self, core: Any) -> None:
        super().__init__(core)
        self._waiting: collections.deque[tuple[Callable[[], Replies], Future[Replies]]] = (
            collections.deque()
        )
        wrap(core, "_has_global_unfinished_reqs", self._meet)

    def between_steps(self, work: Callable[[], Replies]) -> Replies | Future[Replies]:
        core = self._core
        if self.is_held or (core.ignore_start_dp_wave and not core.engines_running):
            return work()  # All the engines have stopped already.
        self._waiting.append((work, result := Future[Replies]()))
        core.engines_running = True
        return result

    def any_engine(self, is_so: bool) -> bool:
        return bool(ParallelConfig.has_unfinished_dp(self._core.dp_group, is_so))

    def _meet(self, stock: Any, has_requests: bool) -> Any:
        goes_on = stock(has_requests or bool(self._waiting))
        if self._is_meeting(self._core.step_counter) and not self.any_engine(not self._waiting):
            self._run_first()
            while self._waiting and self.is_held:
                self._run_first()
        return goes_on

    def _is_meeting(self, step: int) -> bool:
        return bool(step == 1 or step % self._core.dp_sync_interval == 0)

    def _run_first(self) -> None:
        work, result = self._waiting.popleft()
        result.set_result(work())
