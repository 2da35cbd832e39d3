"""The updater's part in a server's HTTP app: its route, its metrics, and readiness."""

import json
from collections.abc import Callable
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from weightpulse._errors import InvalidArgument
from weightpulse._servers.replies import error_reply
from weightpulse._servers.updater import UpdaterHost

PATH = "/v1/weightpulse"
_HEALTH_CHECKS = ("/health", "/ping", "/ready")
_MOST_BYTES = 1 << 20


class Routes:
    """Adds itself to `app`, behind the app's own check of the API key.

    `runs_the_model` takes the path of a POST. Any other request that reaches an engine which is not
    ready waits there.
    """

    host: UpdaterHost

    def __init__(self, app: Any, runs_the_model: Callable[[str], bool]) -> None:
        self._runs_the_model = runs_the_model
        app.router.routes.insert(0, Route(PATH, self._serve, methods=["GET", "POST"]))
        self._app, app.router.middleware_stack = app.router.middleware_stack, self

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        path = scope.get("path", "").removeprefix(scope.get("root_path", ""))
        reply = self._app
        if path.rstrip("/") == "/metrics" and self.host.updater:
            reply = await self._metrics(scope, receive)
        elif self._needs_weights(scope, path) and not self.host.is_ready():
            message = f"The server has not proved its weights yet. {PATH} says why."
            error = {"message": message, "type": "ServiceUnavailableError", "code": 503}
            reply = JSONResponse({"error": error}, 503, {"Retry-After": "1"})
        await reply(scope, receive, send)

    def _needs_weights(self, scope: Any, path: str) -> bool:
        if scope["type"] != "http":
            return False
        if path == PATH:
            return self.host.updater is None
        is_post = scope["method"] in ("POST", "PUT")
        return path.startswith(_HEALTH_CHECKS) or (is_post and self._runs_the_model(path))

    async def _serve(self, request: Request) -> Response:
        if request.method != "POST":
            return JSONResponse(json.loads(self.host.updater.status()))
        body = b""
        async for chunk in request.stream():
            if len(body := body + chunk) > _MOST_BYTES:
                return JSONResponse(error_reply(InvalidArgument("the call is too long")), 413)
        reply = await self.host.call(body.decode(json.detect_encoding(body), "replace"))
        if "kind" in reply:
            return JSONResponse(reply, 400 if reply["kind"] == "InvalidArgument" else 409)
        return JSONResponse(reply, 202 if "ticket" in reply else 200)

    async def _metrics(self, scope: Any, receive: Any) -> Response:
        """The engine's own metrics as plain text, if it has any, and then ours."""
        messages: list[Any] = []

        async def collect(message: Any) -> None:
            messages.append(message)

        plain = [each for each in scope["headers"] if not each[0].startswith(b"accept")]
        await self._app({**scope, "headers": plain}, receive, collect)
        start, *parts = messages
        own = b"".join(part.get("body", b"") for part in parts)
        if start["status"] not in (200, 404):
            return PlainTextResponse(own, start["status"])
        text = (own if start["status"] == 200 else b"") + self.host.updater.metrics().encode()
        return Response(text, media_type="text/plain; version=0.0.4")
