"""Time, memory, and the limits that results are held against."""

import ctypes
import platform
import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

import weightpulse
from inputs import Weights, lanes

T = TypeVar("T")
Row = dict[str, Any]

_libc = ctypes.CDLL(None)
_libc.memcmp.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]


def timed(action: Callable[[], T]) -> tuple[T, float]:
    started = time.perf_counter()
    result = action()
    return result, time.perf_counter() - started


def best_times(actions: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Run the actions in turn, round after round, so that a noisy spell hits them all alike."""
    times = [{name: timed(action)[1] for name, action in actions.items()} for _ in range(rounds)]
    return {name: min(each[name] for each in times) for name in actions}


def resident(field: str = "VmRSS", process: int | str = "self") -> int:
    return 1024 * int(
        re.findall(rf"{field}:\s*(\d+)", Path(f"/proc/{process}/status").read_text())[0]
    )


def with_peak(action: Callable[[], T]) -> tuple[T, int]:
    """Also return how far resident memory rose."""
    _libc.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = resident()
    return action(), max(0, resident("VmHWM") - before)


def run_program(command: Sequence[object]) -> tuple[float, int]:
    """Return a program's seconds and peak resident bytes."""
    with tempfile.NamedTemporaryFile("r") as report:
        # A child of this process would inherit its peak.
        wrapped = ["time", "-f", "%M", "-o", report.name, *map(str, command)]
        _, seconds = timed(lambda: subprocess.run(wrapped, check=True, stdout=subprocess.DEVNULL))
        return seconds, 1024 * int(report.read())


def memcmp(a: Weights, b: Weights) -> bool:
    return all(
        _libc.memcmp(a[name].ctypes.data, b[name].ctypes.data, a[name].nbytes) == 0 for name in a
    )


def memcpy(target: Weights, source: Weights) -> None:
    for name, array in source.items():
        ctypes.memmove(target[name].ctypes.data, array.ctypes.data, array.nbytes)


def on_threads(
    count: int, action: Callable[[Weights, Weights], object], a: Weights, b: Weights
) -> None:
    shares = [
        [{name: side[name] for name in list(a)[i::count]} for i in range(count)] for side in (a, b)
    ]
    with ThreadPoolExecutor(count) as pool:
        list(pool.map(action, *shares))


def yardstick(old: Weights, new: Weights) -> float:
    """Return the entropy, in bytes, of the steps between BF16 weights given the old exponent.

    A step is coded as its number of binary digits, then its sign and lower digits as they are.
    """
    counts = np.zeros((256, 17))
    for name in old:
        before, after = lanes(old[name]), lanes(new[name])
        moved = np.flatnonzero(before != after)
        ends = [
            np.where(bits < 0x8000, bits, 0x7FFF - bits)
            for bits in (before[moved].astype(int), after[moved].astype(int))
        ]
        exponents = before >> 7 & 0xFF
        np.add.at(counts, (exponents[moved], np.frexp(np.abs(ends[1] - ends[0]))[1]), 1)
        counts[:, 0] += np.bincount(exponents, minlength=256) - np.bincount(
            exponents[moved], minlength=256
        )
    shares = np.maximum(counts, 1) / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    return float((counts * (np.arange(17) - np.log2(shares))).sum()) / 8


def machine() -> str:
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cpu = f"{len(names)} cores of {names[0]}" if names else platform.machine()
    return f"{cpu}, kernels for {weightpulse.simd_target()}"


def print_table(title: str, rows: list[Row]) -> None:
    """Print Markdown, ready for the docs."""

    def cell(value: object) -> str:
        if isinstance(value, float):
            return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
        return f"{value:,}" if type(value) is int else "" if value is None else str(value)

    columns = list(dict.fromkeys(name for row in rows for name in row))
    lines = [columns, *([cell(row.get(name)) for name in columns] for row in rows)]
    widths = [max(len(line[i]) for line in lines) for i in range(len(columns))]
    lines.insert(1, ["-" * width for width in widths])
    print(f"\n### {title}\n")
    for line in lines:
        print(
            "| "
            + " | ".join(text.ljust(width) for text, width in zip(line, widths, strict=True))
            + " |",
            flush=True,
        )
