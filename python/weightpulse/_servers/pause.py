"""Times a pause as the requests that it stops would."""

import time
from collections.abc import Callable, Iterable
from typing import Any


class PauseTimer:
    """A pause runs from the end of one step to the start of the next.

    If requests must compute their KV again, it runs on until each has made its next token.
    `progress` counts a request's tokens. It gives None once the request has ended, or somebody
    else has paused the engine.
    """

    def __init__(self, progress: Callable[[Any], int | None]) -> None:
        self.seconds = 0.0
        self._progress = progress
        self._step_ended = 0.0
        self._began: float | None = None
        self._stalled: list[tuple[Any, int | None]] = []
        self._is_recomputing = False

    def begin(self, is_generating: bool) -> None:
        """A pause that has not ended goes on."""
        if self._began is None:
            self._began = self._step_ended if is_generating else time.monotonic()
        self._stalled = []

    def release(self, stalled: Iterable[Any], is_recomputing: bool) -> None:
        """The engine may step again."""
        self._stalled = [(each, self._progress(each)) for each in stalled]
        self._is_recomputing = is_recomputing
        if not self._stalled:
            self._end()
        self.is_over()

    def cancel(self) -> None:
        self.seconds, self._began, self._stalled = 0, None, []

    def before_step(self) -> None:
        if self._stalled and not self._is_recomputing:
            self._end()

    def after_step(self) -> None:
        self._step_ended = time.monotonic()
        self.is_over()

    def is_over(self) -> bool:
        """Whether no released request still waits."""
        while self._stalled:
            request, count = self._stalled[-1]
            if count is not None and self._progress(request) == count:
                return False
            self._stalled.pop()
            if not self._stalled:
                self._end()
        return True

    def _end(self) -> None:
        self.seconds = time.monotonic() - self._began if self._began else 0
        self._began, self._stalled = None, []
