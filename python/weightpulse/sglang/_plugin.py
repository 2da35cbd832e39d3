"""Gives SGLang's schedulers an agent."""

import json
from typing import TYPE_CHECKING, Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

if TYPE_CHECKING:
    from weightpulse.sglang._agent import SglangAgent

_MANAGER = "sglang.srt.managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"
_agents: dict[int, "SglangAgent"] = {}


def register() -> None:
    for method, hook in (
        ("get_weights_by_name", _take_request),
        ("release_memory_occupation", _move_memory),
        ("resume_memory_occupation", _move_memory),
    ):
        HookRegistry.register(f"{_MANAGER}.{method}", hook, HookType.AROUND)
    HookRegistry.register(
        "sglang.srt.model_loader.loader._initialize_model", _record_blueprint, HookType.AROUND
    )


def _record_blueprint(stock: Any, *arguments: Any, **keywords: Any) -> Any:
    from weightpulse._tracing.blueprint import Blueprint

    model = stock(*arguments, **keywords)
    Blueprint.record(model, ("sglang.srt.layers.", "sglang.srt.models."))
    return model


def _take_request(stock: Any, manager: Any, request: Any) -> Any:
    """Take our requests through `get_weights_by_name`, and return the reply as a list of bytes.

    SGLang's other routes for weights wait until no request is running.
    """
    from sglang.srt.managers.io_struct import GetWeightsByNameReqOutput

    method, _, text = request.name.partition(":")
    if method not in {"weightpulse_fetch", "weightpulse_commit"}:
        return stock(manager, request)
    try:
        if id(manager) not in _agents:
            from weightpulse.sglang._agent import SglangAgent

            _agents[id(manager)] = SglangAgent(manager)
        reply = _agents[id(manager)].answer(method.removeprefix("weightpulse_"), text)
    except (AttributeError, ImportError) as error:
        reply = {"kind": "UnsupportedFormat", "error": f"this SGLang lacks a hook: {error}"}
    return GetWeightsByNameReqOutput(parameter=list(json.dumps(reply).encode()))


def _move_memory(stock: Any, manager: Any, request: Any) -> Any:
    if not (agent := _agents.get(id(manager))):
        return stock(manager, request)
    agent.lend_memory(True)
    try:
        return stock(manager, request)
    finally:
        agent.lend_memory("weights" in manager.offload_tags)
