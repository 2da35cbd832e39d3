"""The updater in vLLM's API process."""

import asyncio
import json
import os
from typing import Any

from weightpulse._hooks.check import wrap
from weightpulse._servers.replies import Reply, raise_any_error
from weightpulse._servers.routes import Routes
from weightpulse._servers.updater import UpdaterHost

_MODEL_ROUTES = (
    *("/v1", "/v2", "/inference", "/cohere", "/invocations"),
    *("/pooling", "/classify", "/score", "/rerank", "/generative_scoring"),
)


class VllmHost(UpdaterHost):
    def __init__(self, engine: Any, port: object) -> None:
        super().__init__(port)
        self._engine = engine

    async def ask(self, method: str, request: str) -> list[Reply]:
        client, call = self._engine.engine_core, ("weightpulse", method, request)
        if hasattr(client, "call_utility_all_async"):
            cores = await client.call_utility_all_async(*call)
        else:  # vLLM 0.24 would return the answer of only one engine.
            calls = (client._call_utility_async(*call, engine=each) for each in client.core_engines)
            cores = await asyncio.gather(*calls)
        return [reply for replies in cores for reply in replies]

    def stop_engines(self) -> None:
        self._engine.shutdown()


def add_routes(app: Any) -> Routes:
    return Routes(app, lambda path: path.startswith(_MODEL_ROUTES))


async def host_of(engine: Any, port: object) -> VllmHost:
    """The host of an AsyncLLM's updater, which starts at the first call."""
    if "weightpulse_host" not in vars(engine):
        engine.weightpulse_host = VllmHost(engine, port)
        await engine.weightpulse_host.start(is_shared=engine.engine_core.client_count > 1)
    return engine.weightpulse_host  # type: ignore[no-any-return]


async def call_updater(engine: Any, call: object) -> None:
    host = await host_of(engine, os.getpid())
    raise_any_error(await host.call(json.dumps(call)))


def name_versions_in_replies(state: Any) -> None:
    """OpenAI's routes give the weight versions only if asked, so ask unless the request says no."""

    def with_versions(stock: Any, request: Any, *arguments: Any, **keywords: Any) -> Any:
        if "return_weight_versions" not in request.model_fields_set:
            request.return_weight_versions = True
        return stock(request, *arguments, **keywords)

    for name, method in (("chat", "create_chat_completion"), ("completion", "create_completion")):
        if handler := getattr(state, f"openai_serving_{name}", None):
            wrap(handler, method, with_versions)
