"""Carries out a client's requests in one worker of an engine, which goes on serving meanwhile."""

import dataclasses
import datetime
import functools
import json
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from transformers.utils import cached_file

from weightpulse._engines.draft import TargetModel
from weightpulse._engines.model import Listed, PlacedModel, Placements
from weightpulse._errors import Cancelled, Conflict, Error, InvalidArgument, UnsupportedFormat
from weightpulse._servers.settings import Settings, choose_settings, fixed_settings
from weightpulse.torch._group import Group
from weightpulse.torch._placed import PlacedSubscriber, PlacedUpdate

Reply = dict[str, Any]
Result = TypeVar("Result")
# A rank waits in a collective for as long as no request has reached the others.
_FOR_EVER = datetime.timedelta(days=3650)


@dataclasses.dataclass(frozen=True)
class Request:
    """What a client asks for. A failed request is tried anew if repeated, unless it has an `id`."""

    settings: Settings
    sequence: int | None = None
    step: int | None = None
    tag: str | None = None
    complete: bool = False
    wait: float = 60  # A relay or a cache may show a version some time after its commit.
    digest: str = ""
    id: str = ""
    prove: bool = False

    @property
    def version(self) -> dict[str, Any]:
        """The keywords that name the version."""
        named = {"sequence": self.sequence, "step": self.step, "tag": self.tag}
        return {name: value for name, value in named.items() if value is not None}


@dataclasses.dataclass
class _Job:
    request: Request
    result: Future[Reply] = dataclasses.field(default_factory=Future)
    update: PlacedUpdate | None = None


class Agent(TargetModel):
    """Answers a client's requests. The engine's thread calls `answer`.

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
        self._settings: Settings = {}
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

    def facts(self) -> Reply:
        """What the client must know of the engine."""
        return {}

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
            if not parsed.version:
                raise InvalidArgument("the request names no sequence number, step or tag")
            return {"fetch": self._fetch, "commit": self._commit}[method](parsed)
        except Exception as error:
            is_ours = isinstance(error, Error) and not isinstance(error, Cancelled)
            return {
                "kind": type(error).__name__ if is_ours else "IoError",
                "error": str(error) if isinstance(error, Error) else repr(error),
            }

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
        self._run_engine_tasks()
        if not job.result.done():
            return {"ready": False}
        if job.result.exception() and not request.id:
            self._job = None
        return {"ready": True, **job.result.result(), **self.facts()}

    def _commit(self, request: Request) -> Reply:
        job = self._job
        if not job or (job.request.version, job.request.id) != (request.version, request.id):
            raise InvalidArgument("that version has not been fetched")
        while not job.result.done():
            self._run_engine_tasks()
            time.sleep(0.001)
        self._job = None
        job.result.result()
        if job.update:
            if torch.accelerator.is_available():
                torch.accelerator.synchronize()
            try:
                job.update.commit()
            except Exception as error:
                self._failure = error
                raise
            self._failure = None
        return {"ready": True}

    def _run_engine_tasks(self) -> None:
        while not self._engine_tasks.empty():
            self._engine_tasks.get()()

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
                key = repr(dataclasses.replace(job.request, settings={})).encode()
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
            lambda: choose_settings(fixed_settings(), request.settings, bool(request.digest))
        )
        complete = request.complete or self._failure is not None

        def fetch(is_new: bool) -> PlacedUpdate | None:
            if is_new or not self._subscriber:
                self._subscriber = None
                self._subscriber = group.together(lambda: self._subscribe(settings))
                self._settings = settings
            self._subscriber._stop = lambda: self._job is not job
            return self._subscriber.fetch(request.wait, complete=complete, **request.version)

        try:
            update = fetch(settings != self._settings)
        except Conflict:
            update = fetch(True)  # A new run has the old URL.
        assert update
        if request.digest not in {"", update.version.digest}:
            raise Conflict(
                f"version {update.version.sequence} of the server's stream has other weights"
            )
        if update.is_empty:
            # An empty update gets no pause, and a serving engine's thread must never wait for other
            # ranks, so the commit runs here.
            update.commit()
        else:
            job.update = update
        info = dataclasses.asdict(update.info)
        return {"info": info, "writes": not update.is_empty, "is_complete": update.is_complete}

    def _subscribe(self, settings: Settings) -> PlacedSubscriber:
        options: Any = {name: value for name, value in settings.items() if name != "framework"}
        name = options.pop("adapter", None)
        model, folder = self.adapter(name) if name else (self, _folder_of(self._started_from))
        try:
            return PlacedSubscriber(
                model=model,  # type: ignore[arg-type]
                group=self._ranks,
                started_from=folder,
                **options,
            )
        except TypeError as error:
            raise InvalidArgument(f"the settings are wrong: {error}") from None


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
