"""Runs the core's updater in a server's API process. Several such processes share one."""

import asyncio
import atexit
import concurrent.futures
import hashlib
import json
import multiprocessing
import os
import socket
import threading
import time
from multiprocessing.managers import BaseManager
from typing import Any

from weightpulse import _core
from weightpulse._errors import Error, IoError, logger
from weightpulse._servers.replies import Reply, error_reply, raise_any_error
from weightpulse._servers.settings import VARIABLE, server_settings, starts_with_a_target


class UpdaterHost:
    """An engine's adapter says how to reach the engines, and how to end the server."""

    warn = staticmethod(logger.warning)

    def __init__(self, port: object) -> None:
        self.settings = json.dumps(server_settings())
        # The name is unique among servers, and the same after a restart.
        self.name = f"{socket.gethostname()[:64]}:{port}"
        self.updater: Any = None
        self._is_closing = False

    async def ask(self, method: str, request: str) -> list[Reply]:
        """Have each engine's Stepper answer."""
        raise NotImplementedError

    def stop_engines(self) -> None:
        raise NotImplementedError

    async def start(self, is_shared: bool) -> None:
        """`is_shared` says that the server has other API processes."""
        self._loop = asyncio.get_running_loop()
        try:
            for reply in await self.ask("check" if starts_with_a_target() else "state", "{}"):
                raise_any_error(reply)
            self.updater = self._share() if is_shared else self._make_updater()
        except Exception as error:
            self.give_up(1, error_reply(error)["error"])

    def is_ready(self) -> bool:
        return self.updater is not None and self.updater.is_ready()

    async def call(self, body: str) -> Reply:
        """Set a target, and wait for the outcome. If the timeout passes first, return a ticket."""
        try:
            ticket = self.updater.aim(body)
        except Error as error:
            return error_reply(error)
        timeout = json.loads(body.encode()).get("timeout")
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while time.monotonic() < deadline:
            if outcome := self.updater.outcome(ticket):
                return dict(json.loads(outcome))
            await asyncio.sleep(0.01)
        return {"ticket": ticket}

    def ask_and_wait(self, method: str, request: str) -> str:
        """The updater's threads call this."""
        try:
            asked = asyncio.run_coroutine_threadsafe(self.ask(method, request), self._loop)
            while concurrent.futures.wait([asked], 0.1).not_done:
                if self._is_closing:
                    raise IoError("the server is shutting down")
            return json.dumps(asked.result())
        except Exception as error:
            return json.dumps([error_reply(error)])

    def give_up(self, status: int, cause: str) -> None:
        logger.error("The server cannot do what %s says, so it ends: %s", VARIABLE, cause)
        try:
            self.stop_engines()
        finally:
            os._exit(status)

    def _make_updater(self) -> _core.Updater:
        updater = _core.Updater(self)

        @atexit.register
        def close() -> None:
            self._is_closing = True
            updater.close()

        return updater

    def _share(self) -> Any:
        """The first process to take the address runs the updater, and the others call that one.

        Processes of one family have the same random key, and nobody else can connect.
        """

        class Manager(BaseManager):
            updater: Any

        Manager.register("updater", lambda: updater)
        family = multiprocessing.current_process().authkey + self.name.encode()
        manager = Manager(f"\0weightpulse-{hashlib.sha256(family).hexdigest()[:32]}")
        try:
            server = manager.get_server()
        except OSError:
            manager.connect()
            return manager.updater()
        updater = self._make_updater()
        threading.Thread(target=server.serve_forever, name="weightpulse", daemon=True).start()
        return updater
