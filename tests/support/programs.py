import contextlib
import json
import socket
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
CLI = str(Path(sys.executable).with_name("weightpulse"))


def cli(*arguments, code=0, **options):
    result = subprocess.run(
        [CLI, *map(str, arguments)], capture_output=True, text=True, timeout=120, **options
    )
    assert result.returncode == code, result.stderr
    return result


def cli_json(*arguments):
    return json.loads(cli(*arguments, "--json").stdout)


@contextlib.contextmanager
def running(*command, **options):
    process = subprocess.Popen(list(map(str, command)), text=True, **options)
    try:
        yield process
    finally:
        process.terminate()
        try:
            process.communicate(timeout=3)
        except subprocess.TimeoutExpired:
            process.kill()
            process.communicate()


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [each.getsockname()[1] for each in sockets]


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
