"""Runs the parts, watches them, and kills them."""

import argparse
import os
import secrets
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import requests

import parts
import weightpulse
from journal import Journal
from rollouts import is_ready

PATIENCE = 1200


def status_of(server: parts.Part) -> dict[str, Any]:
    """The server's own account of its updates, or nothing while it is down."""
    try:
        response = requests.get(f"{server.address}/v1/weightpulse", timeout=10)
        return dict(response.json()) if response.ok else {}
    except requests.RequestException:
        return {}


class Cluster:
    """The trainer writes to the store. The servers read only from the relay."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.journal = options, Journal(options.folder)
        self.stores = [parts.seaweedfs(options)] if options.seaweedfs else []
        if self.stores:
            options.url = "s3://runs/cluster"
            os.environ.pop("AWS_SESSION_TOKEN", None)
            os.environ["AWS_ENDPOINT_URL_S3"] = self.stores[0].address
            # SeaweedFS takes these keys for its own, and its clients sign with them.
            os.environ["AWS_ACCESS_KEY_ID"] = "cluster"
            os.environ["AWS_SECRET_ACCESS_KEY"] = secrets.token_hex()
        self.relay = parts.relay(options)
        self.servers = [parts.server(options, n, options.model, self.relay.address) for n in (1, 2)]
        self.trainer = parts.trainer(options, self.servers)
        self.parts = [self.trainer, self.relay, *self.servers, *self.stores]
        self._printed = 0
        self._is_over = threading.Event()
        self._recorders = [
            threading.Thread(target=self._record_updates, args=(each,), daemon=True)
            for each in self.servers
        ]

    def __enter__(self) -> "Cluster":
        try:
            for store in self.stores:
                store.start()
                weightpulse.open_store("s3://runs").put("bucket", [b"A write makes the bucket."])
            for part in (self.relay, *self.servers, self.trainer):
                part.start()
        except BaseException:
            self.__exit__()
            raise
        for recorder in self._recorders:
            recorder.start()
        return self

    def __exit__(self, *_: object) -> None:
        for part in self.parts:
            part.kill()

    def wait(self, what: str, condition: Callable[[], object]) -> None:
        """Print the steps meanwhile. A part that fails by itself ends the run."""
        deadline = time.monotonic() + PATIENCE
        while not condition():
            self._print_steps()
            for part in self.parts:
                if any(part.exit_statuses()):
                    sys.exit(f"{part.log.read_text()[-3000:]}\n{part.name} failed: see {part.log}")
            if time.monotonic() > deadline:
                sys.exit(f"waited {PATIENCE} s for {what}: see the logs in {self.options.folder}")
            time.sleep(0.5)

    def train_for(self, steps: int) -> None:
        for _ in range(steps):
            done = len(self.journal.read("step"))
            self.wait("a step", lambda: len(self.journal.read("step")) > done)  # noqa: B023

    def await_servers(self, sequence: int) -> None:
        def holds(server: parts.Part) -> bool:
            return bool((status_of(server).get("version") or {}).get("sequence", 0) >= sequence)

        self.wait(f"version {sequence} on the servers", lambda: all(map(holds, self.servers)))

    def kill_and_restart(self, part: parts.Part, outage: float) -> None:
        """Return once the servers hold a version that was published after the restart."""
        step = self.journal.read("step")[-1]["step"]
        self.journal.write("kill", part=part.name, address=part.address, step=step)
        part.kill()
        self._print_steps()
        print(f"     SIGKILL to {part.name}", flush=True)
        restart = time.monotonic() + outage
        self.wait("the outage to end", lambda: time.monotonic() >= restart)
        part.start()
        if part in self.servers:
            self.wait(part.name, lambda: is_ready(part.address))
        else:
            self.train_for(1)
        self.journal.write("back", part=part.name, step=self.journal.read("step")[-1]["step"])
        self.await_servers(self.journal.read("step")[-1]["sequence"] + 1)

    def finish_training(self) -> None:
        (self.options.folder / "stop").touch()
        self.wait("the last checkpoint", lambda: set(self.trainer.exit_statuses()) == {0})

    def stop_recording(self) -> None:
        self._is_over.set()
        for recorder in self._recorders:
            recorder.join()

    def _record_updates(self, server: parts.Part) -> None:
        """A server tells only of its last update, and how many it has made since it started."""
        seen, is_last_look = None, False
        while not is_last_look:
            is_last_look = self._is_over.wait(0.1)
            status = status_of(server)
            if status.get("updates") and seen != (status["instance"], status["updates"]):
                seen = status["instance"], status["updates"]
                self.journal.write(
                    "update",
                    server=server.address,
                    name=server.name,
                    instance=status["instance"],
                    number=status["updates"],
                    sequence=status["version"]["sequence"],
                    pause=status["last_update"]["pause_seconds"],
                )

    def _print_steps(self) -> None:
        if not (steps := self.journal.read("step")[self._printed :]):
            return
        if not self._printed:
            print("step  reward        bytes  stall ms  version  learnt from")
        self._printed += len(steps)
        for each in steps:
            print(
                f"{each['step']:4} {each['reward']:7.3f} {each['bytes']:12,}"
                f" {1000 * each['stall']:9.0f} {each['sequence']:8}  {each['learnt_from']}",
                flush=True,
            )
