"""Memory and time at scale: 14 GB on disk, 1 GiB in memory, many tensors and long catch-ups."""

import argparse
import json
import os
import re
import shlex
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import inputs
import weightpulse
from inputs import CLI, Array, bf16, size_of, synthetic
from measure import Row, machine, memcmp, memcpy, print_table, run_program, timed, with_peak


def write_checkpoint(path: Path, tile: Array, count: int) -> None:
    entries = {
        f"layers.{i}.weight": {
            "dtype": "BF16",
            "shape": tile.shape,
            "data_offsets": [i * tile.nbytes, (i + 1) * tile.nbytes],
        }
        for i in range(count)
    }
    header, data = json.dumps(entries).encode(), tile.tobytes()
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for _ in range(count):
            file.write(data)


def evict(path: Path) -> None:
    """Empty the page cache of a file, so that small and large runs both read the disk."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def on_disk(gigabytes: float, folder: Path) -> list[Row]:
    old, new, patch = folder / "old", folder / "new", folder / "patch"
    for path, weights in zip((old, new), synthetic(inputs.TILE, bf16, bf16), strict=True):
        (tile,) = weights.values()
        write_checkpoint(path, tile, round(gigabytes * 1e9 / tile.nbytes))
        evict(path)
    size = old.stat().st_size
    readers = f"cat {shlex.quote(str(old))} & cat {shlex.quote(str(new))}; wait"
    results = {"limit: cat of both": run_program(["sh", "-c", readers])}
    for path in (old, new):
        evict(path)
    results |= {"diff": run_program([CLI, "diff", old, new, "-o", patch])}
    stream, worker = folder / "on-disk", folder / "worker"
    weightpulse.publish(old, stream, 0)
    weightpulse.publish(new, stream, 1, base=old)
    new.unlink()
    evict(old)
    results["apply"] = run_program([CLI, "apply", old, patch, "-o", new])
    new.unlink()
    evict(old)
    results["limit: dd with fsync"] = run_program(
        ["dd", f"if={old}", f"of={new}", "bs=2M", "conv=fsync", "status=none"]
    )
    worker.mkdir()
    for source, flags in ((new, []), (old, ["--in-place"])):
        held = source.replace(worker / "model.safetensors")
        # The note of an earlier sync spares it a pass to find out what the folder holds.
        weightpulse.sync(stream, worker, step=0)
        evict(held)
        results[" ".join(["sync", *flags])] = run_program([CLI, "sync", stream, worker, *flags])
        (worker / ".weightpulse.json").unlink()
    patch.unlink()
    for path in (stream, worker):
        shutil.rmtree(path)
    return [
        {
            "command": name,
            "GB": size / 1e9,
            "seconds": seconds,
            "s/GB": seconds / size * 1e9,
            "peak MB": peak / 1e6,
        }
        for name, (seconds, peak) in results.items()
    ]


def in_memory(folder: Path) -> list[Row]:
    old, new = synthetic(2**29, bf16, bf16)
    held = {name: np.ones_like(array) for name, array in old.items()}
    publisher = weightpulse.Publisher(folder / "stream")
    subscriber = weightpulse.Subscriber(folder / "stream", held)
    peaks = {
        "publisher, snapshot included": with_peak(
            lambda: [publisher.publish(w, i) for i, w in enumerate([old, new, old])]
        )[1],
        "subscriber, loading an anchor": with_peak(lambda: subscriber.sync(step=0))[1],
        "subscriber, one patch": with_peak(lambda: subscriber.sync(step=1))[1],
    }
    if not memcmp(held, new):
        raise AssertionError("the subscriber does not hold the weights")
    return [
        {"1 GiB model, 1% changed": name, "peak / model": peak / size_of(old)}
        for name, peak in peaks.items()
    ]


def many_tensors() -> list[Row]:
    flat = [
        next(iter(weights.values())).reshape(-1, 32)
        for weights in synthetic(inputs.TILE, bf16, bf16)
    ]
    old, new = ({f"experts.{i}.weight": rows[i] for i in range(250_000)} for rows in flat)
    patch, encode = timed(lambda: weightpulse.diff(old, new))
    _, apply = timed(lambda: weightpulse.apply(patch, old))
    return [{"tensors": len(old), "diff s": encode, "apply s": apply, "bytes": len(patch)}]


def bytes_read() -> int:
    """Count this process and the children that it has waited for."""
    return int(re.findall(r"rchar: (\d+)", Path("/proc/self/io").read_text())[0])


def long_catch_up(folder: Path) -> list[Row]:
    rng, count = np.random.default_rng(0), 16
    master = inputs.master_weights(inputs.TILE, rng)
    start = {f"layers.{i}.weight": bf16(master) for i in range(count)}
    write_checkpoint(folder / "start", bf16(master), count)
    paths, last = [folder / f"{i}.patch" for i in range(50)], start
    for path in paths:
        master = inputs.updated(master, rng)
        tile = bf16(master)
        following = {name: tile.copy() for name in start}
        path.write_bytes(bytes(weightpulse.diff(last, following)))
        last = following
    patches, held = (
        list(map(weightpulse.Patch.open, paths)),
        {name: a.copy() for name, a in start.items()},
    )
    _, together = timed(lambda: weightpulse.apply(patches, held, 1))
    memcpy(held, start)
    apart = sum(timed(partial(weightpulse.apply, patch, held, 1))[1] for patch in patches)
    before = bytes_read()
    run_program([CLI, "verify", folder / "start", *paths])
    passes = (bytes_read() - before - sum(map(len, patches))) / size_of(start)
    return [
        {
            "patches": 50,
            "passes over the weights": passes,
            "in one call s": together,
            "one by one s": apart,
        }
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--gigabytes", type=float, default=14, help="of the large checkpoint; 0 for none"
    )
    parser.add_argument(
        "--folder", type=Path, default=inputs.OUT, help="where the files go for now"
    )
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    if shutil.disk_usage(arguments.folder).free < (needed := 3.8 * arguments.gigabytes + 3) * 1e9:
        sys.exit(f"this needs {needed:.0f} GB of free disk in {arguments.folder}")
    print(machine())
    with tempfile.TemporaryDirectory(dir=arguments.folder) as name:
        folder = Path(name)
        print_table("In memory, synthetic", in_memory(folder))
        print_table("Many tensors, synthetic", many_tensors())
        print_table("Catching up on 268 MB, synthetic", long_catch_up(folder))
        if arguments.gigabytes:
            rows = on_disk(arguments.gigabytes / 10, folder) + on_disk(arguments.gigabytes, folder)
            print_table("From a cold disk, synthetic", rows)


if __name__ == "__main__":
    main()
