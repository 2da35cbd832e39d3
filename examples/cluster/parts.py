"""How each part of the cluster is started, and how it is killed."""

import argparse
import contextlib
import itertools
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
RANKS = 2
# Clients draw their own ports from a higher range, so none takes that of a part which is down.
PORTS = itertools.count(18400)


@dataclass
class Part:
    """A command that runs once for each of `ranks`, with those variables added."""

    name: str
    folder: Path
    command: list[Any]
    address: str = ""
    ranks: list[dict[str, Any]] = field(default_factory=lambda: [{}])
    processes: list[subprocess.Popen[bytes]] = field(default_factory=list)

    @property
    def log(self) -> Path:
        return self.folder / f"{self.name.replace(' ', '-')}.log"

    def start(self) -> None:
        with self.log.open("a") as log:
            for variables in self.ranks:
                process = subprocess.Popen(
                    list(map(str, self.command)),
                    env=os.environ | {name: str(value) for name, value in variables.items()},
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
                self.processes.append(process)

    def kill(self) -> None:
        """Send SIGKILL to every process of the part, so that none can tidy up."""
        for process in self.processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        while self.processes:
            self.processes.pop().wait()

    def exit_statuses(self) -> list[int | None]:
        return [process.poll() for process in self.processes]


def free_port() -> int:
    while True:
        port = next(PORTS)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def relay(options: argparse.Namespace) -> Part:
    port = free_port()
    command = [Path(sys.executable).with_name("weightpulse"), "serve", options.url, "--port", port]
    return Part("relay", options.folder, command, f"http://127.0.0.1:{port}")


def server(options: argparse.Namespace, number: int, model: Path, url: str | None) -> Part:
    """A vLLM server that follows the stream at `url`. With no URL, it only serves `model`."""
    name, port = f"server {number}" if url else "fresh server", free_port()
    variables = {}
    if url:
        settings = {"url": url, "follow": True, "kv_cache": "keep", "name": name}
        variables = {"VLLM_PLUGINS": "weightpulse", "WEIGHTPULSE_WORKER": json.dumps(settings)}
    if options.gpus:
        variables["CUDA_VISIBLE_DEVICES"] = options.gpus[RANKS + number - 1]
    command = [*shlex.split(options.vllm), "serve", model, "--host", "127.0.0.1", "--port", port]
    command += ["--dtype", "bfloat16", "--max-model-len", 256, "--generation-config", "vllm"]
    return Part(name, options.folder, command, f"http://127.0.0.1:{port}", [variables])


def trainer(options: argparse.Namespace, servers: list[Part]) -> Part:
    """The ranks get torchrun's variables. Under torchrun itself they would outlive its kill."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": RANKS}
    command = [sys.executable, HERE / "trainer.py", "--servers", *(s.address for s in servers)]
    for name in ("model", "url", "folder", "staleness", "lr"):
        command += [f"--{name}", getattr(options, name)]
    if options.gpus:
        command += ["--device", "cuda"]
        shared["CUDA_VISIBLE_DEVICES"] = ",".join(options.gpus[:RANKS])
    ranks = [shared | {"RANK": rank, "LOCAL_RANK": rank} for rank in range(RANKS)]
    return Part("trainer", options.folder, command, ranks=ranks)


def seaweedfs(options: argparse.Namespace) -> Part:
    """An S3 server on loopback, which makes a bucket when it is first written to."""
    (data := options.folder / "store").mkdir()
    services = ("s3", "master", "volume", "filer")
    ports = {f"{each}.port{kind}": free_port() for each in services for kind in ("", ".grpc")}
    command = [options.seaweedfs, "server", "-s3", f"-dir={data}", "-ip=127.0.0.1"]
    command += ["-master.telemetry=false", "-s3.port.iceberg=0"]
    command += ["-master.volumeSizeLimitMB=1024", "-volume.max=64"]
    command += [f"-{name}={port}" for name, port in ports.items()]
    return Part("store", options.folder, command, f"http://127.0.0.1:{ports['s3.port']}")
