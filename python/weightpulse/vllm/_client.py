"""Walks a vLLM server through an update."""

import contextlib
import http.client
import json
import os
import time
import urllib.error
import urllib.request
from typing import Any

from weightpulse import _errors
from weightpulse._api.patch import StrPath
from weightpulse._errors import Error, InvalidArgument, IoError, logger

_POLL_SECONDS = 0.02


class Client:
    """Brings the server at `address`, run with VLLM_SERVER_DEV_MODE=1, to a version of `url`.

    Args:
        url: The stream, as the server's workers reach it. So are the paths in `options`.
        timeout: Seconds for the download, and for each request.
        options: For each worker's EngineSubscriber, such as `host_copy`, `trust` and `secret`.
    """

    def __init__(
        self,
        address: str,
        url: StrPath,
        *,
        timeout: float = 1800,
        api_key: str = "",
        **options: Any,
    ) -> None:
        if not isinstance(url, (str, os.PathLike)):
            raise InvalidArgument(f"the server needs the stream's URL, not a {type(url).__name__}")
        self._address = address.rstrip("/")
        self._settings = json.loads(json.dumps({"url": url, **options}, default=os.fspath))
        self._timeout = timeout
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"
        self._is_mixed = False

    def update(self, sequence: int, *, complete: bool = False) -> None:
        """Download, then pause, write, reset the caches and resume.

        `complete` reloads every tensor, for a model whose kernels rearrange weights after loading.
        If the download fails, the server goes on with its last version. If writing fails, it is
        tried once more with every tensor; after that the server stays paused until a call succeeds.
        """
        config = self._call("server_info?config_format=json")["vllm_config"]
        by_plugin = (config.get("weight_transfer_config") or {}).get("backend") == "weightpulse"
        if not by_plugin and config["parallel_config"]["data_parallel_size"] > 1:
            raise InvalidArgument(
                "with data parallelism, vLLM hides most replies of the extension; use the plug-in"
            )
        # Images that are being encoded cannot be started again, so those requests end first.
        mode = "wait" if config["model_config"].get("multimodal_config") else "keep"
        for is_last in (self._is_mixed, True):
            order = {
                "settings": self._settings,
                "sequence": sequence,
                "complete": complete or self._is_mixed,
            }
            self._download(order, by_plugin)
            self._call(f"pause?mode={mode}&clear_cache=false", {})
            self._is_mixed = True
            try:
                self._write(order, by_plugin)
                break
            except Error as error:
                if is_last:
                    raise type(error)(
                        f"{error}; the server stays paused until an update succeeds"
                    ) from None
                logger.warning("%s; reloading every tensor", error)
        self._call("reset_encoder_cache", {})
        # Requests that were under way compute their prefixes again, with the new weights.
        if self._call("reset_prefix_cache?reset_running_requests=true", {}).get("success") is False:
            raise IoError(f"{self._address} could not reset its prefix cache, and stays paused")
        self._call("resume", {})
        self._is_mixed = False

    def _download(self, order: dict[str, Any], by_plugin: bool) -> None:
        if by_plugin:
            self._call("init_weight_transfer_engine", {"init_info": order})
            return
        deadline = time.monotonic() + self._timeout
        while not all(reply["ready"] for reply in self._on_workers("weightpulse_fetch", order)):
            if time.monotonic() > deadline:
                raise IoError(
                    f"{self._address} did not download version {order['sequence']} in time"
                )
            time.sleep(_POLL_SECONDS)

    def _write(self, order: dict[str, Any], by_plugin: bool) -> None:
        if by_plugin:
            self._call("start_weight_update", {})
            try:
                self._call("update_weights", {"update_info": {"sequence": order["sequence"]}})
            except Error:
                # The workers that did not fail are still in the update, and would refuse another.
                with contextlib.suppress(Error):
                    self._call("finish_weight_update", {})
                raise
            self._call("finish_weight_update", {"weight_version": str(order["sequence"])})
        else:
            self._on_workers("weightpulse_commit", order)

    def _on_workers(self, method: str, order: dict[str, Any]) -> list[dict[str, Any]]:
        replies: list[dict[str, Any]] = self._call(
            "collective_rpc", {"method": method, "args": [json.dumps(order)]}
        )["results"]
        for rank, reply in enumerate(replies):
            if "error" in reply:
                raise getattr(_errors, reply["kind"], Error)(
                    f"{self._address}, worker {rank}: {reply['error']}"
                )
        return replies

    def _call(self, route: str, body: object = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(f"{self._address}/{route}", data, self._headers)
        try:
            with urllib.request.urlopen(request, timeout=self._timeout) as reply:
                return json.loads(reply.read() or b"{}")
        except urllib.error.HTTPError as error:
            hint = "; is VLLM_SERVER_DEV_MODE=1 set?" if error.code == 404 else ""
            text = error.read(300).decode(errors="replace")
            raise IoError(f"{request.full_url} answered {error.code} {text}{hint}") from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise IoError(f"{request.full_url}: {error}") from None
