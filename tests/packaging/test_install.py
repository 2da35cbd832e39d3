"""Installs outside the checkout.

`make test-dist` takes a wheel made from the sdist, and adds a git URL.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.programs import ROOT

TOOLS = Path(sys.executable).parent
SOURCES = ["wheel", "git"] if os.environ.get("WEIGHTPULSE_DIST") else ["wheel"]
SYSTEM_LIBRARIES = (
    "ld-linux",
    "linux-vdso",
    "libc.",
    "libm.",
    "libgcc_s.",
    "libstdc++.",
    "libz.",
    "libresolv.",
)
USE = """
import json, subprocess, sys, weightpulse

assert weightpulse.__file__.startswith(sys.prefix)
header = json.dumps({"w": {"dtype": "U8", "shape": [900], "data_offsets": [0, 900]}}).encode()
for step in range(2):
    data = bytes([step]) + bytes(899)
    open("trainer", "wb").write(len(header).to_bytes(8, "little") + header + data)
    weightpulse.publish("trainer", "stream", step)
    with weightpulse.Server("stream") as server:
        subprocess.run([sys.prefix + "/bin/weightpulse", "sync", server.url, "worker"], check=True)
    assert weightpulse.digest("worker") == weightpulse.digest("trainer")
"""


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout


def check_finds_plugin(prefix):
    """Both the command and the package get as far as asking for a GPU."""
    in_python = "import weightpulse._core as core; core.Device.cuda(0)"
    for command in (["weightpulse", "doctor", "--gpu"], ["python", "-I", "-c", in_python]):
        result = subprocess.run(
            [prefix / "bin" / command[0], *command[1:]],
            env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
            capture_output=True,
            text=True,
        )
        assert re.search("no NVIDIA driver|finds no GPU", result.stderr), result.stderr


def wheel_from_this_build(folder):
    run(
        TOOLS / "pip",
        "wheel",
        "--no-build-isolation",
        "--no-deps",
        "-Cbuild-dir=build/release",
        "-w",
        folder / "raw",
        ".",
        cwd=ROOT,
    )
    run(TOOLS / "auditwheel", "repair", "-w", folder, *folder.glob("raw/*.whl"))


@pytest.mark.parametrize("source", SOURCES)
def test_a_clean_environment_gets_the_command_and_the_package(source, tmp_path, monkeypatch):
    if len(SOURCES) == 1:
        with monkeypatch.context() as patch:
            patch.setenv("PATH", str(TOOLS), prepend=os.pathsep)
            wheel_from_this_build(tmp_path / "dist")
    dist = tmp_path / "dist" if len(SOURCES) == 1 else ROOT / "dist"
    package = f"git+{ROOT.as_uri()}" if source == "git" else next(dist.glob("*.whl"))
    run(sys.executable, "-m", "venv", tmp_path / "clean")
    run(tmp_path / "clean/bin/pip", "install", package)
    assert run(tmp_path / "clean/bin/python", "-I", "-c", USE, cwd=tmp_path).count("step") == 2
    if source == "wheel":
        binaries = [
            *tmp_path.glob("clean/lib/**/_core*.so"),
            *tmp_path.glob("clean/lib/**/weightpulse.scripts/weightpulse"),
        ]
        assert len(binaries) == 2
        check_finds_plugin(tmp_path / "clean")
        binaries += tmp_path.glob("clean/lib/**/libweightpulse_cuda.so")
        lines = [line.strip() for binary in binaries for line in run("ldd", binary).splitlines()]
        assert [
            line
            for line in lines
            if str(tmp_path) not in line and not any(name in line for name in SYSTEM_LIBRARIES)
        ] == []


def test_the_library_exports_what_the_headers_declare_and_nothing_else():
    headers = "".join(path.read_text() for path in ROOT.glob("include/weightpulse/*.h"))
    classes = set(
        re.findall(r"^(?:class|struct) (?:\[\[\w+]] )?(\w+) (?:final )?[{:]", headers, re.MULTILINE)
    )
    functions = set(re.findall(r"^\S.* (\w+)\(", headers, re.MULTILINE))
    symbols = run(
        "nm", "-DC", "--defined-only", "--just-symbols", ROOT / "build/release/libweightpulse.so"
    )
    exported = {
        re.sub(r"^(typeinfo|typeinfo name|vtable) for |weightpulse::|[<(\[].*", "", symbol)
        for symbol in symbols.splitlines()
    }
    assert {"Publisher::publish", "Group::together", "Error", "diff"} <= exported
    assert {name.partition("::")[0] for name in exported} - classes - functions == set()
    assert [name for name in exported if re.search("::(Impl|State)", name)] == []


def test_a_separate_cmake_project_finds_the_installed_library(tmp_path):
    cmake = TOOLS / "cmake"
    run(
        cmake,
        "--install",
        ROOT / "build/release",
        "--component",
        "library",
        "--prefix",
        tmp_path / "prefix",
    )
    assert not any(str(ROOT) in path.read_text() for path in tmp_path.glob("prefix/**/*.cmake"))
    run(
        cmake,
        "-S",
        ROOT / "examples/cpp",
        "-B",
        tmp_path / "build",
        f"-DCMAKE_PREFIX_PATH={tmp_path}/prefix",
    )
    run(cmake, "--build", tmp_path / "build")
    assert run(tmp_path / "build/follow", tmp_path / "stream").count("identical") == 3
