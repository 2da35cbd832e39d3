"""The updater in SGLang's HTTP workers."""

import asyncio
import contextlib
import json
import os
import time
import zlib
from collections.abc import AsyncIterator
from typing import Any

from sglang.srt.entrypoints import http_server
from sglang.srt.managers.io_struct import GetWeightsByNameReqInput
from sglang.srt.runtime_context import get_serving
from sglang.srt.utils.auth import AUTH_LEVELS, AuthLevel
from sglang.srt.utils.process import kill_process_tree

from weightpulse._hooks.check import wrap
from weightpulse._servers.replies import Reply
from weightpulse._servers.routes import PATH, Routes
from weightpulse._servers.updater import UpdaterHost
from weightpulse.sglang._stepper import PREFIX


class SglangHost(UpdaterHost):
    def __init__(self, manager: Any) -> None:
        super().__init__(get_serving().port)
        self._manager = manager
        self._is_shared = get_serving().tokenizer_worker_num > 1

    async def ask(self, method: str, request: str) -> list[Reply]:
        call = GetWeightsByNameReqInput(name=f"{PREFIX}{method}:{request}")
        answers = await self._manager.get_weights_by_name(call)
        replies = []
        for packed in answers if isinstance(answers[0], list) else [answers]:
            label, some = json.loads(zlib.decompress(bytes(map(int, packed))))
            replies += some
        if label != self._manager.config_value("weight_version"):
            self._manager.record_config_updates("weightpulse", weight_version=label)
        return replies

    def stop_engines(self) -> None:
        kill_process_tree(os.getppid() if self._is_shared else os.getpid(), self._is_shared)

    async def run(self) -> None:
        await self.start(self._is_shared)
        # Each HTTP worker has its own copy of the weight version.
        while self._is_shared:
            await asyncio.sleep(0.2)
            await self.ask("state", "{}")


def install() -> None:
    AUTH_LEVELS[PATH] = AuthLevel.ADMIN_OPTIONAL
    app = http_server.app
    routes = Routes(app, lambda path: AUTH_LEVELS.get(path, AuthLevel.NORMAL) == AuthLevel.NORMAL)
    tasks = []

    def start() -> None:
        assert isinstance(routes.host, SglangHost)
        tasks.append(asyncio.create_task(routes.host.run()))

    def set_global_state(stock: Any, state: Any) -> None:
        """One of several workers gets here within its app's start, and a lone worker before it."""
        stock(state)
        routes.host = SglangHost(state.tokenizer_manager)
        with contextlib.suppress(RuntimeError):
            asyncio.get_running_loop()
            start()

    @contextlib.asynccontextmanager
    async def lifespan(stock: Any, app: Any) -> AsyncIterator[Any]:
        start()
        async with stock(app) as state:
            yield state

    def warm_up(stock: Any, *arguments: Any, **keywords: Any) -> Any:
        """A warm-up that was refused would end the server."""
        while not routes.host.is_ready():
            time.sleep(0.1)
        return stock(*arguments, **keywords)

    wrap(http_server, "set_global_state", set_global_state)
    wrap(http_server, "_wait_and_warmup", warm_up)
    wrap(app.router, "lifespan_context", lifespan)
