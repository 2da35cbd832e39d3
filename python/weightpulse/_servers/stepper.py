"""The updater's part on the thread that steps an engine. What it does lies between two steps."""

import json
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from weightpulse._errors import InvalidArgument
from weightpulse._servers.pause import PauseTimer
from weightpulse._servers.replies import Reply, error_reply
from weightpulse._servers.settings import VARIABLE, starts_with_a_target

_UNPROVED = "unproved"
_SALT_MARK = "|weightpulse:"
Replies = list[Reply]


class Stepper:
    """Answers the updater. It never touches the engine's own pause, which is somebody else's.

    Attributes:
        is_held: The engine must run no step, since its weights are unproved.
    """

    def __init__(self) -> None:
        self.is_held = starts_with_a_target()
        self._has_updater = False
        self._salt = ""
        self._fetch_id = self._stale_id = ""
        self._was_overwritten = False  # Since the last commit.
        self.timer = PauseTimer(self.progress)

    def ask_ranks(self, method: str, request: str) -> Replies:
        """Have the Agent of each rank answer."""
        raise NotImplementedError

    def between_steps(self, work: Callable[[], Replies]) -> Replies | Future[Replies]:
        """Run `work` once all the engines that step together have come to the same step."""
        return work()

    def any_engine(self, is_so: bool) -> bool:
        """Whether it is so for any of the engines that step together. All of them must ask."""
        return is_so

    def finish_steps(self, keeps_kv: bool) -> None:
        """Wait for the steps that are under way."""
        raise NotImplementedError

    def running(self) -> list[Any]:
        """The requests that the next step would carry on, if the engine is not paused."""
        raise NotImplementedError

    def progress(self, request: Any) -> int | None:
        """How many tokens the request has made. None once it has ended or somebody has paused."""
        raise NotImplementedError

    def clear_caches(self, keeps_kv: bool) -> bool:
        """Drop what the old weights have computed. Return whether no KV of theirs is left."""
        raise NotImplementedError

    def write(self, request: str, holds_kv: bool) -> Replies:
        return self.ask_ranks("commit", request)

    def set_label(self, label: str) -> None:
        """Set the weight version that replies give for the tokens of later steps."""
        raise NotImplementedError

    def answer(self, method: str, text: str) -> Replies | Future[Replies]:
        self._has_updater = True
        request = json.loads(text)
        if method == "state":
            is_pausing = not self.timer.is_over()
            return [
                {"is_held": self.is_held, "is_pausing": is_pausing, "pause": self.timer.seconds}
            ]
        if method == "hold":
            return self.between_steps(self._hold)
        if method == "commit":
            return self.between_steps(lambda: self._commit(request))
        self._fetch_id = request.get("id", "")
        replies = self.ask_ranks(method, text)
        return [{**reply, "was_overwritten": self._was_overwritten} for reply in replies]

    def salted(self, own: str | None) -> str | None:
        """A request's cache key, under which it matches only KV of the weights now in memory."""
        return (own or "").partition(_SALT_MARK)[0] + self._salt if self._salt else own

    def check_may_serve(self) -> None:
        if self.is_held and not self._has_updater:
            refuse_to_serve()

    def note_overwrite(self) -> None:
        """Call when somebody else replaces or discards the weights."""
        self._stale_id, self._was_overwritten = self._fetch_id, True
        if self._salt:
            self.set_label(_UNPROVED)
            self.between_steps(self._hold)

    def _hold(self) -> Replies:
        self.finish_steps(keeps_kv=True)
        if self.running():
            self.timer.begin(is_generating=True)
        self.is_held = True
        self.set_label(_UNPROVED)
        return [{}]

    def _commit(self, request: Reply) -> Replies:
        if self.any_engine(request["id"] == self._stale_id):
            if self._salt:
                self._hold()
            return [{"is_stale": True}]
        order = json.dumps({"id": request["id"]})
        if not request["writes"] and not self.is_held:
            self.timer.cancel()
            self.set_label(request["label"])
            return self.ask_ranks("commit", order)
        keeps_kv = request["keeps_kv"] and not self.is_held
        stalled = []
        try:
            self.finish_steps(keeps_kv)
            self.timer.begin(bool(stalled := self.running()))
            is_cleared = self.clear_caches(keeps_kv)
        except Exception as error:
            replies = [error_reply(error)]
        else:
            replies = self.write(order, holds_kv=not is_cleared)
        if any(reply.get("is_unproved") for reply in replies):
            self._hold()
        elif not any("kind" in reply for reply in replies):
            self.is_held = self._was_overwritten = False
            # Requests that keep their KV go on storing it under the last salt, so that salt must
            # never come back, not even with the same weights.
            self._salt = _SALT_MARK + request["digest"] + ("" if is_cleared else request["id"])
            self.set_label(request["label"])
        if not self.is_held:
            self.timer.release(stalled, is_recomputing=not keeps_kv)
        return replies


def refuse_to_serve() -> None:
    raise InvalidArgument(
        f"{VARIABLE} names a version to hold, but this engine has no updater. The updater runs in "
        "the engine's HTTP server in Python, and vLLM needs VLLM_PLUGINS=weightpulse for it"
    )
