"""What users see when the backend is right, wrong or missing."""

import json
import os
import re
import subprocess
import sys

import pytest

from support.devices import HAS_GPU, STAND_IN
from support.programs import cli

FAULTY = {"WEIGHTPULSE_CUDA": str(STAND_IN), "STAND_IN_FAULTY": "1"}
USE = """
import weightpulse as wp
from weightpulse._devices import handles
from support.devices import device_of
from support.weights import Trainer, bits

real = handles.has_backend
with device_of("portable") as device:
    handles.has_backend = real
    trainer = Trainer()
    worker = device.on(trainer.weights())
    for _ in range(2):
        wp.apply(wp.diff(worker, device.on(trainer.step())), worker)
    assert bits(worker) == bits(trainer.weights())
"""
no_gpu = pytest.mark.skipif(HAS_GPU, reason="only the stand-in can be made faulty")


def doctor(*arguments, code=0, **variables):
    return cli(
        "doctor", *arguments, code=code, env=os.environ | variables | {"STAND_IN_ALONE": "1"}
    )


@pytest.mark.slow
def test_every_pass_is_checked_and_timed():
    plugin = {} if HAS_GPU else {"WEIGHTPULSE_CUDA": str(STAND_IN)}
    report = json.loads(doctor("--gpu", "--json", **plugin).stdout)
    assert report["ok"]
    for gpu in report["gpus"]:
        names = " ".join(check["name"] for check in gpu["checks"])
        assert all(each in names for each in ("hash", "compare", "locate", "scatter"))
        assert all(check["detail"].endswith(" GB/s") for check in gpu["checks"])


@no_gpu
@pytest.mark.slow
def test_a_gpu_that_sums_wrongly_fails():
    result = doctor("--gpu", code=8, **FAULTY)
    assert "  ok      copy" in result.stdout
    assert "  FAILED  hash: its result is not the CPU's" in result.stdout
    assert "a GPU failed these checks: hash, " in result.stderr


@no_gpu
def test_first_use_leaves_only_the_fixed_buffers():
    program = f"""
import ctypes, weightpulse
weightpulse._core.Device.cuda(0)
counters = ctypes.CDLL({str(STAND_IN)!r}).stand_in_counters
counters.restype = ctypes.POINTER(ctypes.c_int64)
print(counters()[2], counters()[4])
"""
    environment = os.environ | {"WEIGHTPULSE_CUDA": str(STAND_IN)}
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment)
    # The tables take half a megabyte. Each thread that was at work has left 4 MiB on both sides.
    on_gpu, pinned = map(int, printed.split())
    assert round((on_gpu - pinned) / 1e5) == 5
    assert pinned in range(4 << 20, 33 << 20, 4 << 20)


@no_gpu
def test_a_gpu_that_is_full_at_first_use_is_tried_again():
    program = """
import torch, weightpulse as wp
from support.devices import device_of

with device_of("stand-in") as device:
    weights = {"w": torch.arange(1 << 20)}
    held = device.on(weights)
    for allowed in (1, 2, 3, 5, 8, 13, 30, 1000):
        device.counters.failing = device.counters.allocations + allowed
        try:
            wp.digest(held)
            break
        except wp.IoError as error:
            assert "out of memory" in str(error)
    assert allowed > 13
    device.counters.failing = device.counters.to_host = 0
    assert wp.digest(held) == wp.digest(weights)
    assert 0 < device.counters.to_host < 1000
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, text=True
    )
    assert (result.returncode, result.stderr) == (0, "")


def test_the_real_plugin_says_that_it_has_no_gpu():
    error = doctor("--gpu", code=3, CUDA_VISIBLE_DEVICES="").stderr
    assert "no NVIDIA driver" in error or "finds no GPU" in error


def test_a_missing_plugin_and_wrong_arguments(tmp_path):
    missing = doctor("--gpu", code=3, WEIGHTPULSE_CUDA=str(tmp_path / "none.so"))
    assert "there is no CUDA plug-in" in missing.stderr
    for arguments in ([], ["--gpu", tmp_path]):
        assert "either a URL or --gpu" in doctor(*arguments, code=2).stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        pytest.param(FAULTY, 'GPU 1 failed the check "hash"', marks=no_gpu),
        pytest.param({}, "no NVIDIA driver|finds no GPU", marks=no_gpu),
        ({"WEIGHTPULSE_CUDA": "none.so"}, "no CUDA plug-in"),
    ],
)
def test_the_library_warns_once_and_takes_the_portable_path(variables, cause):
    environment = os.environ | variables | {"PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run(
        [sys.executable, "-c", USE], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert len(re.findall(f"(?:{cause}).* takes the portable path", result.stderr)) == 1
