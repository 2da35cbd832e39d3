import contextlib
import json
import os
import resource
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
CLI = shutil.which("weightpulse", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
PROMTOOL = ROOT / "build/tools/bin/promtool"
# Runs named tests within a test, where they need a namespace or ranks of their own.
PYTEST = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]


def cli(*arguments, code=0, **options):
    result = subprocess.run(
        [CLI, *map(str, arguments)], capture_output=True, text=True, timeout=120, **options
    )
    assert result.returncode == code, result.stderr
    return result


def cut_short(*arguments, at):
    """Run the CLI until it first writes to a file past `at` bytes, which ends it."""
    limit = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (at, at))}
    done = subprocess.run([CLI, *map(str, arguments)], capture_output=True, timeout=120, **limit)
    assert done.returncode != 0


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


def isolated(*command, timeout=600, **variables):
    """Run in new namespaces with only loopback, so nothing leaves and nothing outlives it."""
    unshare = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    if os.geteuid() != 0:
        unshare.append("--map-root-user")
    environment = {
        **os.environ,
        "PATH": os.environ["PATH"] + ":/usr/sbin:/sbin",
        "PYTHONPATH": str(ROOT / "tests"),
        "no_proxy": "*",
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_HUB_OFFLINE": "1",
        "NO_GCE_CHECK": "true",
        "OMP_NUM_THREADS": "1",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Ray then looks for no address but loopback.
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_worker_niceness": "0",  # Otherwise any test that runs beside them starves them.
        "RLLIB_TEST_NO_TF_IMPORT": "1",
        "TPU_SKIP_MDS_QUERY": "1",
        "VLLM_NO_USAGE_STATS": "1",
        **{name: str(value) for name, value in variables.items()},
    }
    shell = ["sh", "-c", 'ip link set lo up && "$@"', "sh"]
    result = subprocess.run(
        [*unshare, *shell, *map(str, command)],
        env=environment,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr[-6000:]
    return result.stdout


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [each.getsockname()[1] for each in sockets]


def wait_for(condition, seconds=60, period=0.02):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(period)
    return result


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
