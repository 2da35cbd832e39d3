"""Adds the golden files that are missing. It never changes one that is there.

The expected results come from the bytes that go in, never from decoding. Private keys are not
kept, so a new signed or encrypted stream needs keys with new names.
"""

import contextlib
import hashlib
import json
import math
import os
import shutil
import struct
import subprocess
import tempfile
import threading
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors.numpy
from reader import crc64

import weightpulse as wp
from weightpulse import _core
from weightpulse._api.store import native_store
from weightpulse._api.stream import stream_options
from weightpulse._tensors.borrowed import TensorSpec
from weightpulse._tensors.placements import PlacementSpec

HERE = Path(__file__).parent / "format1"
BITS = {
    4: "F4",
    6: "F6_E2M3 F6_E3M2",
    8: "BOOL U8 I8 F8_E5M2 F8_E4M3 F8_E8M0 F8_E4M3FNUZ F8_E5M2FNUZ",
    16: "I16 U16 F16 BF16",
    32: "I32 U32 F32",
    64: "C64 F64 I64 U64",
}


def every_dtype(rng):
    """Two sets of {name: (dtype, shape, bytes)}, with sparse, dense and no changes."""
    old = {
        f"{dtype}.{kind}": (dtype, (4, 16), rng.integers(0, 256, 8 * bits, np.uint8))
        for bits, names in BITS.items()
        for dtype in names.split()
        for kind in ("sparse", "dense")
    }
    old |= {
        "scalar é": ("F32", (), np.zeros(4, np.uint8)),
        "empty": ("I8", (0, 3), np.zeros(0, np.uint8)),
    }
    new = {name: (dtype, shape, data.copy()) for name, (dtype, shape, data) in old.items()}
    for name, (_, _, data) in new.items():
        if name.endswith("dense"):
            data[:] = 7
        elif data.size > 4:
            data[rng.integers(0, data.size, 3)] += np.uint8(1)
    return old, new


def trained(rng, elements, steps):
    """BF16 views of synthetic training, with a tied pair."""
    master = rng.normal(0, 0.02, elements).astype(np.float32)
    master[5] = 1e-20
    for _ in range(steps):
        tensor = ("BF16", (elements,), master.astype(ml_dtypes.bfloat16).view(np.uint8))
        yield {"embed": tensor, "head": tensor}
        master += rng.normal(0, 5e-7, elements).astype(np.float32)


def two_cells(rng):
    """Mostly zeros, changed in runs, in clusters, across the border of a cell and at the end."""
    old = np.zeros(1_100_000, np.uint16)
    new = old.copy()
    new[1000:9000] = 1
    new[rng.integers(20_000, 21_000, 300)] = rng.geometric(0.01, 300) ** 2
    new[rng.integers(30_000, 1_000_000, 300)] = 0x8001
    new[[1_048_575, 1_048_576, -1]] = 0x7FC1
    late = old.copy()
    late[-2] = 1
    return [
        {
            "w": ("BF16", (1100, 1000), a.view(np.uint8)),
            "x": ("BF16", (1100, 1000), b.view(np.uint8)),
        }
        for a, b in [(old, old.copy()), (new, late)]
    ]


def described(weights):
    return [
        TensorSpec(name, dtype, shape, data.ctypes.data, data.nbytes)
        for name, (dtype, shape, data) in weights.items()
    ]


def expectation(weights):
    return {
        "digest": _core.digest(described(weights), _core.Execution(), _core.Cast()),
        "sha256": hashlib.sha256(
            b"".join(weights[name][2].tobytes() for name in sorted(weights))
        ).hexdigest(),
    }


def publish_in_parts(url, versions, settings, size=3):
    barrier, slots = threading.Barrier(size), [b""] * size

    def run(rank):
        def gather(own):
            slots[rank] = own
            barrier.wait()
            gathered = list(slots)
            barrier.wait()
            return gathered

        publisher = _core.Publisher(native_store(url), _core.Group(rank, gather), settings)
        for step, weights in enumerate(versions):
            shards = []
            for each in described(weights):
                data = weights[each.name][2]
                count = math.prod(each.shape) // size
                address = each.memory + rank * data.nbytes // size
                box = PlacementSpec(
                    each.name, [rank * count], [count], address, tensor_shape=[count * size]
                )
                shards.append(each._replace(memory=[box], size=0))
            publisher.publish(_core.Weights(shards), step, _core.PublishOptions())

    threads = [threading.Thread(target=run, args=[rank]) for rank in range(size)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def resealed(patch, at, value):
    """Changes one byte of the index, and makes its CRC right again."""
    start = len(patch) - 16 - struct.unpack("<Q", patch[-16:-8])[0]
    body = bytearray(patch[start:-8])
    body[at] = value(body[at])
    return patch[:start] + body + struct.pack("<Q", crc64(bytes(body)))


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


def make_patches(folder, cases):
    rng = np.random.default_rng(1)
    for name, (old, new) in {
        "dtypes": every_dtype(rng),
        "trained": trained(rng, 33_000, 2),
        "cells": two_cells(rng),
    }.items():
        base = f"{name}.anchor"
        (folder / base).write_bytes(_core.anchor(described(old), _core.DiffOptions()).to_bytes())
        cases[base] = {"chain": [base], **expectation(old)}
        for codec in ("relative", "absolute"):
            patch = _core.diff(described(old), described(new), _core.DiffOptions(codec=codec))
            (folder / f"{name}.{codec}").write_bytes(patch.to_bytes())
            cases[f"{name}.{codec}"] = {"chain": [base, f"{name}.{codec}"], **expectation(new)}
    good = (folder / "trained.relative").read_bytes()
    for name, (data, error) in {
        "cut-short": (good[:-1], "CorruptData"),
        "bad-segment": (flipped(good, 20), "CorruptData"),
        "bad-index": (flipped(good, len(good) - 30), "CorruptData"),
        "unknown-codec": (resealed(good, 0, lambda _: 2), "CorruptData"),
        "steps-in-absolute": (resealed(good, 0, lambda _: 1), "CorruptData"),
        "wrong-target": (resealed(good, 40, lambda byte: byte ^ 1), "CorruptData"),
        "wrong-base": (resealed(good, 5, lambda byte: byte ^ 1), "BaseMismatch"),
        "newer-format": (good[:6] + b"\xff\xff" + good[8:], "UnsupportedFormat"),
    }.items():
        (folder / f"invalid.{name}").write_bytes(data)
        cases[f"invalid.{name}"] = {"chain": ["trained.anchor", f"invalid.{name}"], "error": error}


def make_streams(folder, cases):
    versions = list(trained(np.random.default_rng(2), 600, 6))
    wp.keygen(folder / "test")
    wp.keygen(folder / "other")
    (folder / "side").mkdir()
    (folder / "side/config.json").write_text("{}\n")
    for name, (codec, signs, encrypts) in {
        "plain": ("relative", False, False),
        "signed": ("absolute", True, False),
        "encrypted": ("relative", False, True),
        "sharded": ("relative", True, True),
    }.items():
        keys = {
            "sign_key": folder / "test.key" if signs else None,
            "secret": folder / "test.secret" if encrypts else None,
        }
        settings = _core.PublisherOptions(
            codec=codec, files=folder / "side", stream=stream_options(keys)
        )
        steps = range(6 if name == "plain" else 2)
        if name == "sharded":
            publish_in_parts(folder / name, versions[:2], settings)
        else:
            publisher = _core.Publisher(native_store(folder / name), None, settings)
            for step in steps:
                publisher.publish(
                    _core.Weights(described(versions[step])), step, _core.PublishOptions()
                )
                if step == 2:
                    wp.merge(folder / name, spans=[], anchor=True)
        if name == "sharded":
            wp.merge(folder / name, spans=[], anchor=True, **keys)
        if name == "plain":
            wp.merge(folder / name, spans=[2])
            wp.prune(folder / name, wp.Retention(versions=3, anchors=1, grace=0))
        options = {"trust": "test.pub"} if signs else {}
        options |= {"secret": "test.secret"} if encrypts else {}
        for step in steps[2:] if name == "plain" else steps:
            cases[f"{name}.{step}"] = {
                "stream": name,
                "options": options,
                "step": step,
                **expectation(versions[step]),
            }

    for name, stream, options in [
        ("unsigned", "plain", {"trust": "test.pub"}),
        ("other-key", "signed", {"trust": "other.pub"}),
        ("no-secret", "encrypted", {}),
        ("other-secret", "encrypted", {"secret": "other.secret"}),
        ("not-encrypted", "plain", {"secret": "test.secret"}),
    ]:
        cases[f"invalid.{name}"] = {
            "stream": stream,
            "options": options,
            "step": 1,
            "error": "TrustError",
        }
    head = (folder / "signed/head").read_bytes()
    for name, old, new, error in [
        ("forged", b'"step":1', b'"step":7', "TrustError"),
        ("newer-record", b"record 1", b"record 999", "UnsupportedFormat"),
    ]:
        lines = head[:-65].replace(old, new)
        (folder / f"invalid.{name}").mkdir()
        (folder / f"invalid.{name}/head").write_bytes(
            lines + hashlib.sha256(lines).hexdigest().encode() + b"\n"
        )
        cases[f"invalid.{name}"] = {
            "stream": f"invalid.{name}",
            "options": {"trust": "test.pub"},
            "step": 1,
            "error": error,
        }
    damaged = Path(shutil.copytree(folder / "signed", folder / "invalid.damaged-object"))
    for path in damaged.glob("objects/*2-*"):
        path.write_bytes(flipped(path.read_bytes(), 9))
    cases[damaged.name] = {"stream": damaged.name, "options": {}, "step": 1, "error": "CorruptData"}
    shutil.rmtree(folder / "side")
    for key in folder.glob("*.key"):
        key.unlink()


def make_histories(folder, cases):
    """Streams that begin with no anchor, and tags of format 1 and of format 2."""
    versions = [{"embed": each["embed"]} for each in trained(np.random.default_rng(3), 600, 6)]
    arrays = [{"embed": each["embed"][2].view(ml_dtypes.bfloat16)} for each in versions]
    safetensors.numpy.save_file(arrays[0], folder / "start.safetensors")

    def add(stream, version, step, **options):
        key = "tag" if isinstance(version, str) else "step"
        case = {"stream": stream, "options": options, key: version}
        cases[f"{stream}.{version}"] = case | expectation(versions[step])

    with contextlib.chdir(folder):
        for name, options in {
            "started": {"start_from": "start.safetensors"},
            "late-anchor": {"background": True},
            "tagged": {},
        }.items():
            with wp.Publisher(name, **options) as publisher:
                for step in (1, 2, 3, 2, 4, 5):
                    publisher.publish(arrays[step], step)
    add("started", 5, 5, start_from="start.safetensors")
    cases["invalid.no-start"] = {"stream": "started", "options": {}, "step": 5, "error": "NotFound"}
    add("late-anchor", 1, 1)
    add("late-anchor", 4, 4)

    # WEIGHTPULSE_RELEASE is a build of the release that wrote tags in format 1.
    released = Path(os.environ["WEIGHTPULSE_RELEASE"], "bin/weightpulse")
    subprocess.run([released, "tag", folder / "tagged", "old", "--step=1"], check=True)
    for name, step in [("first", 1), ("shared", 3), ("moved", 4), ("moved", 2)]:
        wp.tag(folder / "tagged", name, step=step, force=True)
    wp.untag(folder / "tagged", "first")
    wp.merge(folder / "tagged", spans=[], anchor=True)
    wp.prune(folder / "tagged", wp.Retention(versions=1, anchors=1, grace=0))
    for name, step in {"old": 1, "shared": 3, "moved": 2}.items():
        add("tagged", name, step)


if __name__ == "__main__":
    HERE.mkdir(exist_ok=True)
    listing, sums = HERE / "cases.json", HERE / "SHA256SUMS"
    kept, cases = json.loads(listing.read_text()) if listing.exists() else {}, {}
    with tempfile.TemporaryDirectory() as scratch, sums.open("a") as out:
        make_patches(Path(scratch), cases)
        make_streams(Path(scratch), cases)
        make_histories(Path(scratch), cases)
        for made in sorted(Path(scratch).iterdir()):
            if not (HERE / made.name).exists():
                path = Path(shutil.move(made, HERE))
                for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
                    if file.is_file():
                        print(
                            f"{hashlib.sha256(file.read_bytes()).hexdigest()} ",
                            f"{file.relative_to(HERE)}",
                            file=out,
                        )
    lines = [
        f"{json.dumps(name)}: {json.dumps(case)}" for name, case in (kept | cases | kept).items()
    ]
    listing.write_text("{\n" + ",\n".join(lines) + "\n}\n")
