"""Two processes in network namespaces of their own, joined by a link that the kernel limits.

The trainer runs under `ISOLATED`, and starts the worker. Orders and replies go through pipes.
"""

import pickle
import subprocess
import sys
from typing import IO, Any, Self

ISOLATED = ["unshare", "--map-root-user", "--net", "env", "no_proxy=*"]
TRAINER, WORKER = "10.78.0.1", "10.78.0.2"


def _run(*commands: str) -> None:
    for command in commands:
        subprocess.run(command.split(), check=True)


class Pipes:
    def __init__(self, incoming: IO[bytes], outgoing: IO[bytes]) -> None:
        self._incoming, self._outgoing = incoming, outgoing

    def send(self, value: object) -> None:
        pickle.dump(value, self._outgoing)
        self._outgoing.flush()

    def receive(self) -> Any:
        return pickle.load(self._incoming)


class TrainerEnd(Pipes):
    """Starts Python with `arguments`. That program calls `worker_end`, and ends at `None`."""

    def __init__(self, *arguments: object) -> None:
        command = ["unshare", "--net", sys.executable, *map(str, arguments)]
        self._worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._worker.stdin
        assert self._worker.stdout
        super().__init__(self._worker.stdout, self._worker.stdin)
        self.receive()
        _run(
            f"ip link add trainer type veth peer name worker netns {self._worker.pid}",
            f"ip address add {TRAINER}/24 dev trainer",
            "ip link set trainer up",
        )
        self.send("linked")

    def limit(self, mbit: float | None) -> None:
        # The bucket holds a millisecond, or two packets, so that idle time buys no head start.
        shape = f"tbf rate {mbit}mbit burst {max(3200, int(125 * mbit))} limit 8m" if mbit else None
        _run(f"tc qdisc replace dev trainer root {shape or 'pfifo'}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind:
            self._worker.kill()
        else:
            self.send(None)
        self._worker.wait()


def worker_end() -> Pipes:
    trainer = Pipes(sys.stdin.buffer, sys.stdout.buffer)
    trainer.send("in its namespace")
    trainer.receive()
    _run(f"ip address add {WORKER}/24 dev worker", "ip link set worker up")
    return trainer
