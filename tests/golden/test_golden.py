"""The library and the second reader both read every stored example of the formats."""

import hashlib
import json
import subprocess
from pathlib import Path

import numpy as np
import pytest

import weightpulse as wp
from golden import reader
from support.programs import CLI

FILES = Path(__file__).parent / "format1"
CASES = json.loads((FILES / "cases.json").read_text())


def sha256_of_tensors(path):
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    places = [
        entry["data_offsets"]
        for name, entry in sorted(json.loads(data[8:start]).items())
        if name != "__metadata__"
    ]
    return hashlib.sha256(
        b"".join(data[start + first : start + end] for first, end in places)
    ).hexdigest()


def test_no_golden_file_has_changed():
    listed = dict(
        line.split("  ")[::-1] for line in (FILES / "SHA256SUMS").read_text().splitlines()
    )
    found = {
        str(path.relative_to(FILES)): hashlib.sha256(path.read_bytes()).hexdigest()
        for path in FILES.rglob("*")
        if path.is_file()
    }
    assert {name: found[name] for name in found.keys() - {"SHA256SUMS", "cases.json"}} == listed


@pytest.mark.parametrize("name", CASES)
def test_the_library(name, tmp_path):
    case, out = CASES[name], tmp_path / "model.safetensors"
    if "chain" in case:
        arguments = ["apply", *case["chain"], "-o", out]
    else:
        version = f"--tag={case['tag']}" if "tag" in case else f"--step={case['step']}"
        arguments = ["sync", case["stream"], tmp_path, version]
        arguments += [f"--{key.replace('_', '-')}={file}" for key, file in case["options"].items()]
    result = subprocess.run([CLI, *arguments], cwd=FILES, capture_output=True, text=True)
    if "error" in case:
        assert (result.stderr.splitlines()[-1].split(":")[0], out.exists()) == (
            case["error"],
            False,
        )
        assert case["error"] != "UnsupportedFormat" or "upgrade weightpulse" in result.stderr
    else:
        assert (wp.digest(out), sha256_of_tensors(out)) == (case["digest"], case["sha256"])


@pytest.mark.parametrize("name", CASES)
def test_the_second_reader(name):
    case = CASES[name]

    def read():
        if "stream" in case:
            return reader.read_stream(
                FILES / case["stream"],
                case.get("tag") or case["step"],
                **{key: FILES / file for key, file in case["options"].items()},
            )
        weights = None
        for file in case["chain"]:
            weights = reader.apply((FILES / file).read_bytes(), weights)
        return weights

    if "error" in case:
        with pytest.raises(reader.Refused) as refusal:
            read()
        assert refusal.value.kind == case["error"]
    else:
        weights = read()
        assert reader.digest(weights) == case["digest"]
        assert (
            hashlib.sha256(b"".join(weights[name][2] for name in sorted(weights))).hexdigest()
            == case["sha256"]
        )


def test_the_second_reader_takes_what_is_written_today_in_several_chunks(tmp_path):
    wp.keygen(tmp_path / "run")
    weights = np.random.default_rng(0).integers(0, 256, 4_300_000, np.uint8)
    with wp.Publisher(tmp_path / "stream", secret=tmp_path / "run.secret") as publisher:
        publisher.publish({"w": weights}, 0)
    assert list((tmp_path / "stream/objects").glob("*.chunks"))
    assert (
        reader.read_stream(tmp_path / "stream", 0, secret=tmp_path / "run.secret")["w"][2]
        == weights.tobytes()
    )
