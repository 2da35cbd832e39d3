"""Carries out the updater's requests in one rank of an engine, which goes on serving meanwhile."""

import dataclasses
import datetime
import functools
import json
import queue
import threading
import time
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from transformers.utils import cached_file

from weightpulse import _core
from weightpulse._api.store import BuiltInStore
from weightpulse._engines.draft import TargetModel
from weightpulse._engines.model import Listed, PlacedModel, Placements
from weightpulse._errors import Conflict, InvalidArgument, UnsupportedFormat
from weightpulse._servers.replies import Reply, error_reply
from weightpulse._servers.settings import server_settings
from weightpulse.torch._group import Group
from weightpulse.torch._placed import PlacedSubscriber, PlacedUpdate

Result = TypeVar("Result")
# A rank waits in a collective for as long as no request has reached the others.
_FOR_EVER = datetime.timedelta(days=3650)
# A relay or a cache may show a version to one rank later than to the updater.
_LONGEST_LAG = 60


@dataclasses.dataclass(frozen=True)
class Request:
    """What the updater asks for. `settings` are only those that a call was allowed to choose."""

    id: str = ""
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    sequence: int | None = None
    tag: str | None = None
    digest: str = ""
    complete: bool = False
    prove: bool = False


@dataclasses.dataclass
class _Job:
    request: Request
    result: Future[Reply] = dataclasses.field(default_factory=Future)
    update: PlacedUpdate | None = None
    # The subscriber, if it held a version when the job began.
    trusted: PlacedSubscriber | None = None
    engine_seconds: float = 0


class Agent(TargetModel):
    """Answers the updater's requests. The engine's thread calls `answer`.

    The work runs on another thread, with a process group of its own. A rank that waited on the
    engine's thread could block another rank's step, and so deadlock.
    """

    def __init__(self, module: torch.nn.Module, started_from: str | None, config: Any) -> None:
        """`started_from` is a folder or a name on the Hub; `config` is the transformers config."""
        super().__init__(module)
        if isinstance(recipe := getattr(config, "quantization_config", None), dict):
            self.stored_as = recipe.get("quant_method")
        self._started_from = started_from
        self._job: _Job | None = None
        self._jobs: queue.SimpleQueue[_Job] = queue.SimpleQueue()
        self._engine_tasks: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._subscriber: PlacedSubscriber | None = None
        self._settings = ""
        self._failure: Exception | None = None  # Of the last commit.
        self._device = (
            torch.accelerator.current_device_index() if torch.accelerator.is_available() else None
        )
        self._thread = threading.Thread(target=self._work, name="weightpulse", daemon=True)
        self._thread.start()

    def check(self) -> None:
        """Raise unless the engine may be updated now. Every rank must come to the same verdict."""

    def adapter(self, name: str) -> tuple[PlacedModel, Path]:
        """The LoRA adapter that the engine serves under `name`, and the folder it came from."""
        raise InvalidArgument("only vLLM takes an adapter; publish the merged model instead")

    def answer(self, method: str, request: str) -> Reply:
        """Return the reply. An error is returned too, never raised.

        After an exception, the engine would leave the other ranks' replies unread.
        """
        try:
            self.check()
            if isinstance(self._failure, UnsupportedFormat):
                raise self._failure
            try:
                parsed = Request(**json.loads(request))
            except (TypeError, ValueError) as error:
                raise InvalidArgument(f"that is no request: {error}") from None
            if method == "check":
                return {}
            return {"fetch": self._fetch, "commit": self._commit}[method](parsed)
        except Exception as error:
            return error_reply(error)

    def lend_memory(self, is_lent: bool) -> None:
        """Call with True before the engine releases its memory, and with False once it is back."""
        self.devices.suspend(is_lent)
        self._job = None

    def place(self, tensors: Listed, started_from: Listed) -> Placements:
        """Trace on the engine's thread, which may otherwise change the model meanwhile."""
        placed = self.on_engine_thread(functools.partial(super().place, tensors, started_from))
        # The new handles have the engine's stream, on which each pass would wait for a step.
        self.devices.join_streams()
        return placed

    def on_engine_thread(self, work: Callable[[], Result]) -> Result:
        if threading.current_thread() is not self._thread:
            return work()
        result: Future[Result] = Future()
        self._engine_tasks.put(lambda: _settle(result, work))
        return result.result()

    def _fetch(self, request: Request) -> Reply:
        if not self._job or self._job.request != request:
            self._job = _Job(request)
            self._jobs.put(self._job)
        job = self._job
        self._run_engine_tasks(job)
        reply: Reply = {"ready": job.result.done(), "engine_seconds": job.engine_seconds}
        if reply["ready"]:
            failure: Any = job.result.exception()
            reply |= error_reply(failure) if failure else job.result.result()
        return {**reply, "is_unproved": bool(job.trusted and not job.trusted.version)}

    def _run_engine_tasks(self, job: _Job) -> None:
        while not self._engine_tasks.empty():
            started = time.monotonic()
            self._engine_tasks.get()()
            job.engine_seconds += time.monotonic() - started

    def _commit(self, request: Request) -> Reply:
        job = self._job
        if not job or job.request.id != request.id:
            self._job = None
            raise Conflict("that version has not been fetched, or the server has slept since")
        # In SGLang one rank answers for all, so another may be a moment behind it.
        while not futures.wait([job.result], timeout=0.001).done:
            self._run_engine_tasks(job)
        self._job = None
        job.result.result()
        if job.update:
            if torch.accelerator.is_available():
                torch.accelerator.synchronize()
            try:
                job.update.commit()
            except Exception as error:
                self._failure = error
                return {**error_reply(error), "is_unproved": True}
            self._failure = None
        return {}

    def _work(self) -> None:
        job = self._jobs.get()
        try:
            if self._device is not None:
                torch.accelerator.set_device_index(self._device)
            is_alone = not dist.is_initialized() or dist.get_world_size() == 1
            self._ranks = None if is_alone else dist.new_group(backend="gloo", timeout=_FOR_EVER)
            group = Group(self._ranks)
            while True:
                # A rank may have seen a request that the others never will, so each takes its
                # latest.
                while not self._jobs.empty():
                    job = self._jobs.get()
                key = repr(job.request).encode()
                if len(set(group.together(lambda: group.native.exchange(key)))) > 1:  # noqa: B023
                    time.sleep(0.01)
                    continue
                _settle(job.result, lambda: self._carry_out(job, group))  # noqa: B023
                job = self._jobs.get()
        except Exception as error:
            while True:
                job.result.set_exception(error)
                job = self._jobs.get()

    def _carry_out(self, job: _Job, group: Group) -> Reply:
        request = job.request
        if request.prove:
            if not self._subscriber:
                raise InvalidArgument("nothing has been fetched")
            proof = self._subscriber.prove()
            return {"proof": dataclasses.asdict(proof)} if group.rank == 0 else {}
        settings = group.together(
            lambda: _core.subscriber_settings(
                json.dumps(server_settings()), json.dumps(request.settings)
            )
        )
        complete = request.complete or self._failure is not None

        def fetch(is_new: bool) -> PlacedUpdate | None:
            if is_new or not self._subscriber:
                self._subscriber = None
                self._subscriber = group.together(lambda: self._subscribe(settings))
                self._settings = settings
            self._subscriber._stop = lambda: self._job is not job
            job.trusted = self._subscriber if self._subscriber.version else None
            return self._subscriber.fetch(
                _LONGEST_LAG, sequence=request.sequence, tag=request.tag, complete=complete
            )

        try:
            update = fetch(settings != self._settings)
        except Conflict:
            update = fetch(True)  # A new run has the old URL.
        assert update
        if request.digest != update.version.digest:
            raise Conflict(
                f"version {update.version.sequence} of the server's stream has other weights"
            )
        if update.is_empty:
            # An empty update gets no pause, and a serving engine's thread must never wait for other
            # ranks, so the commit runs here.
            job.trusted = None
            update.commit()
        else:
            job.update = update
        info = dataclasses.asdict(update.info)
        return {"info": info, "writes": not update.is_empty, "is_complete": update.is_complete}

    def _subscribe(self, settings: str) -> PlacedSubscriber:
        options = json.loads(settings)
        anonymous = _core.StoreOptions(anonymous=options.pop("anonymous"))
        store = BuiltInStore(_core.open_store(options.pop("url"), anonymous))
        name = options.pop("adapter", None)
        model, folder = self.adapter(name) if name else (self, _folder_of(self._started_from))
        return PlacedSubscriber(
            store,
            model,  # type: ignore[arg-type]
            group=self._ranks,
            started_from=folder,
            **options,
        )


def _settle(future: Future[Result], work: Callable[[], Result]) -> None:
    try:
        future.set_result(work())
    except Exception as error:
        future.set_exception(error)


def _folder_of(model: str | None) -> Path | None:
    """Return the folder of the engine's checkpoint, or None unless it is local safetensors."""
    try:
        config = model and cached_file(model, "config.json", local_files_only=True)
    except (OSError, ValueError):
        return None
    return (
        Path(config).parent if config and any(Path(config).parent.glob("*.safetensors")) else None
    )
