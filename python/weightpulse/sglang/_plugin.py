"""Installs the updater's parts in SGLang's schedulers and HTTP workers."""

import multiprocessing
import sys
from typing import Any

from sglang.srt.environ import envs
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from weightpulse._hooks import sglang as _checked  # noqa: F401
from weightpulse._hooks.check import wrap
from weightpulse._servers.settings import starts_with_a_target
from weightpulse._servers.stepper import refuse_to_serve
from weightpulse.sglang._stepper import SglangStepper

_OVERWRITING_METHODS = (
    *(f"update_weights_from_{source}" for source in ("disk", "distributed", "ipc", "tensor")),
    *("begin_weight_update", "plugin_weight_update"),
)


def register() -> None:
    if starts_with_a_target() and envs.SGLANG_RUST_SERVER.get():
        refuse_to_serve()
    HookRegistry.register(
        "sglang.srt.model_loader.loader._initialize_model", _record_blueprint, HookType.AROUND
    )
    wrap(Scheduler, "init_pause_state", _add_stepper)
    wrap(Scheduler, "_add_request_to_queue", _on_stepper(SglangStepper.enqueue))
    wrap(Scheduler, "run_batch", _on_stepper(SglangStepper.run_batch))
    wrap(Scheduler, "process_batch_result", _on_stepper(SglangStepper.process_result))
    for name, method in (
        ("get_weights_by_name", SglangStepper.take_request),
        ("release_memory_occupation", SglangStepper.move_memory),
        ("resume_memory_occupation", SglangStepper.move_memory),
        *((name, SglangStepper.overwrite) for name in _OVERWRITING_METHODS),
    ):
        wrap(SchedulerWeightUpdaterManager, name, _on_stepper(method))
    # Only the first process and any further HTTP workers need the HTTP server's slow imports.
    if not multiprocessing.parent_process() or "sglang.srt.entrypoints.http_server" in sys.modules:
        from weightpulse.sglang._host import install

        install()


def _on_stepper(method: Any) -> Any:
    """Hand a method of the scheduler, or of one of its parts, to the scheduler's stepper."""

    def around(stock: Any, owner: Any, *arguments: Any, **keywords: Any) -> Any:
        stepper = getattr(owner, "scheduler", owner).weightpulse_stepper
        return method(stepper, lambda: stock(owner, *arguments, **keywords), *arguments)

    return around


def _add_stepper(stock: Any, scheduler: Any) -> None:
    stock(scheduler)
    scheduler.weightpulse_stepper = SglangStepper(scheduler)


def _record_blueprint(stock: Any, *arguments: Any, **keywords: Any) -> Any:
    from weightpulse._tracing.blueprint import Blueprint

    model = stock(*arguments, **keywords)
    Blueprint.record(model, ("sglang.srt.layers.", "sglang.srt.models."))
    return model
