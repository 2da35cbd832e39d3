"""No lost key locks workers out, and history is neither lost by default nor unbounded."""

import errno
import hashlib
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy

import weightpulse as wp
from support.programs import CLI, cli, isolated
from support.streams import Remote, Run


def body_of(path):
    return json.loads(path.read_bytes().split(b"\n")[1])


@pytest.fixture
def files(tmp_path):
    (tmp_path / "files").mkdir()
    (tmp_path / "files/config.json").write_text("{}")
    return tmp_path / "files"


@pytest.mark.parametrize("is_encrypted", [False, True])
def test_the_writer_makes_good_the_loss_of_any_one_key(is_encrypted, files, tmp_path):
    wp.keygen(tmp_path / "run")
    options = {"secret": tmp_path / "run.secret"} if is_encrypted else {}

    def start(stream):
        run = Run(stream, files=files, **options).publish(3)
        wp.merge(stream, anchor=True, **options)
        return run.publish(2)

    def keys_of(stream):
        paths = [path for path in stream.rglob("*") if path.is_file()]
        return sorted(paths, key=lambda path: (str(path).split("-")[:-1], path.stat().st_size))

    start(tmp_path / "counted")
    count = len(keys_of(tmp_path / "counted"))
    assert count == 16
    for number in range(count):
        stream, out = tmp_path / f"stream{number}", tmp_path / f"out{number}"
        run = start(stream)
        keys_of(stream)[number].unlink()
        run.publish(2)
        wp.sync(stream, out, **options)
        assert (wp.digest(out), (out / "config.json").read_text()) == (run.digests[-1], "{}")


def test_a_stream_survives_an_expiry_rule(files, tmp_path):
    stream = tmp_path / "stream"
    run = Run(stream, files=files).publish(3)
    # This one never had the files, but it has read them from the stream.
    run.publisher = wp.Publisher(stream)
    run.publish()
    for folder in ("objects", "versions"):
        shutil.rmtree(stream / folder)
    run.publish()
    wp.sync(stream, tmp_path / "out")
    assert wp.digest(tmp_path / "out") == run.digests[-1]
    assert (tmp_path / "out/config.json").exists()


@pytest.mark.parametrize("attachment", ["tensors", "files"])
def test_storing_an_attachment_again_mends_the_earlier_versions(attachment, files, tmp_path):
    stream = tmp_path / "stream"
    run = Run(stream, files=files).publish(2)
    path = stream / body_of(stream / "head")[attachment]["key"]
    path.write_bytes(path.read_bytes()[::-1])
    run.publisher = wp.Publisher(stream, files=files)
    run.publish()
    assert len(wp.verify(stream).versions) == 3


def test_a_trainer_does_not_go_on_without_side_files_that_were_lost(files, tmp_path):
    stream = tmp_path / "stream"
    run = Run(stream, files=files).publish()
    wp.sync(stream, tmp_path / "old")
    (stream / body_of(stream / "head")["files"]["key"]).unlink()
    with pytest.raises(wp.InvalidArgument, match=r"config and tokenizer files are lost.*--files"):
        wp.Publisher(stream).publish(run.weights, 1)
    run.publisher = wp.Publisher(stream, files=files)
    run.publish()
    for folder in ("old", "new"):
        assert wp.sync(stream, tmp_path / folder).version.digest == run.digests[-1]
        assert (tmp_path / folder / "config.json").exists()


@pytest.mark.parametrize("retention", [None, wp.Retention(versions=500)])
def test_a_stream_remembers_its_retention(retention, tmp_path):
    stream, checkpoint = tmp_path / "stream", tmp_path / "model.safetensors"
    run = Run(stream, size=5000, retention=retention).publish(130)
    safetensors.numpy.save_file(run.weights, checkpoint)
    wp.publish(checkpoint, stream, 0, anchor=True)
    cli("publish", checkpoint, stream, "--step=0", "--anchor")
    run.publisher = wp.Publisher(stream)
    run.publish(20)
    cli("prune", stream, "--grace=0")
    assert wp.prune(stream).oldest == 1
    assert len(wp.verify(stream).versions) == 152

    assert wp.prune(stream, wp.Retention(), dry_run=True).oldest == 1
    assert wp.prune(stream, wp.Retention(versions=100), dry_run=True).oldest > 1
    cli("publish", checkpoint, stream, "--step=0", "--anchor", "--keep-versions=100")
    assert "retention" not in body_of(stream / "head")
    assert 100 <= len(wp.inspect(stream).versions) < 130


@pytest.mark.parametrize(
    ("field", "flag"),
    [("versions", "--keep-versions"), ("anchors", "--keep-anchors"), ("grace", "--grace")],
)
def test_one_field_of_a_retention_leaves_the_others_alone(field, flag, tmp_path):
    stream, checkpoint = tmp_path / "stream", tmp_path / "model.safetensors"
    remembered = {"versions": 5000, "anchors": 50, "grace": 9000}
    run = Run(stream, size=5000, retention=wp.Retention(**remembered)).publish(130)
    safetensors.numpy.save_file(run.weights, checkpoint)
    cli("prune", stream, flag, 1)
    wp.prune(stream, wp.Retention(**{field: 1}))
    cli("publish", checkpoint, stream, "--step=0", "--anchor", flag, 1)
    assert body_of(stream / "head")["retention"] == remembered | {field: 1}
    wp.publish(checkpoint, stream, 0, anchor=True, retention=wp.Retention(**{field: 2}))
    assert body_of(stream / "head")["retention"] == remembered | {field: 2}
    assert len(wp.inspect(stream).versions) == 132

    cli("publish", checkpoint, stream, "--step=0", "--keep-all", "--keep-versions=1", code=2)
    cli("publish", checkpoint, stream, "--step=0", "--keep-all")
    others = remembered | {field: 2}
    del others["versions"]
    assert body_of(stream / "head")["retention"] == others


def test_every_listed_version_can_be_synced(tmp_path):
    stream, held = tmp_path / "stream", {"w": np.zeros(9)}
    with wp.Publisher(stream) as publisher:
        for value, step in enumerate([0, 1, 2, 1, 2]):
            publisher.publish({"w": np.full(9, float(value))}, step)
    subscriber = wp.Subscriber(stream, held)
    for version in reversed(wp.inspect(stream).versions):
        cli("sync", stream, tmp_path / "cli", "--sequence", version.sequence)
        assert wp.sync(stream, tmp_path / "python", sequence=version.sequence).version == version
        subscriber.sync(sequence=version.sequence)
        assert set(map(wp.digest, [held, tmp_path / "cli", tmp_path / "python"])) == {
            version.digest
        }
    for options, code in [(["6"], 3), (["0"], 2), (["1", "--step=0"], 2), (["1", "--follow"], 2)]:
        cli("sync", stream, tmp_path / "cli", "--sequence", *options, code=code)


@pytest.mark.parametrize("has_withdrawn", [False, True])
def test_prune_frees_a_disk_that_is_really_full(has_withdrawn, tmp_path):
    retention = wp.Retention(versions=1, anchors=1) if has_withdrawn else None
    run = Run(tmp_path / "stream", retention=retention).publish(30)
    script = """
        mount -t tmpfs -o size=2m disk "$1" && cp -r "$2" "$1" && cd "$1" || exit 1
        cat /dev/zero > ballast
        "$0" prune stream --keep-versions=1 --keep-anchors=1 --grace=0 || exit 1
        head -c 100000 /dev/zero > room && "$0" verify stream --json
    """
    run.publish(anchor=True) if not has_withdrawn else wp.merge(tmp_path / "stream", anchor=True)
    (tmp_path / "disk").mkdir()
    output = isolated("sh", "-c", script, CLI, tmp_path / "disk", tmp_path / "stream")
    assert json.loads(output.splitlines()[-1])["digest"] == run.digests[-1]


def test_old_catalogs_go_even_if_every_version_stays(tmp_path):
    Run(tmp_path, retention=None).publish(60)
    assert len(wp.merge(tmp_path, spans=[2])) > 25
    assert len(list((tmp_path / "catalogs").iterdir())) == 16
    assert len(wp.verify(tmp_path).versions) == 60


def test_a_full_catalog_is_thinned(tmp_path):
    run = Run(tmp_path, retention=None).publish(30)
    wp.merge(tmp_path, spans=[4])
    run.publish()
    catalog = body_of(tmp_path / "catalog")
    merged = next(link for link in catalog["shortcuts"] if "from" in link)
    catalog["generation"] += 1

    def dump(value):
        return json.dumps(value, separators=(",", ":")).encode()

    catalog["shortcuts"] += [merged] * (
        ((4 << 20) - 110 - len(dump(catalog))) // len(dump(merged) + b",")
    )
    lines = b"weightpulse-record 1 clear\n" + dump(catalog) + b"\nunsigned\n"
    for name in ("catalog", f"catalogs/{catalog['generation']:012}"):
        (tmp_path / name).write_bytes(lines + hashlib.sha256(lines).hexdigest().encode() + b"\n")
    assert wp.merge(tmp_path, spans=[4], anchor=True) != []
    assert (tmp_path / "catalog").stat().st_size < 3 << 20
    assert run.join(tmp_path).patches == 0
    assert wp.sync(tmp_path, tmp_path / "first", sequence=2).version.digest == run.digests[1]
    assert wp.merge(tmp_path, spans=[4]) == []


def test_an_anchor_that_cannot_be_listed_is_not_sent_at_every_step(tmp_path):
    far, tries = Remote(tmp_path), []

    def refuse(call, key):
        if call == "create" and key.startswith("catalogs"):
            tries.append(key)
            raise OSError(errno.EACCES, "denied")

    far.before = refuse
    run = Run(far, background=False).publish(100)
    assert 3 <= len(tries) <= 8
    run.join(tmp_path)


PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def test_a_late_join_holds_one_list_of_tensors(tmp_path):
    flat = np.random.default_rng(0).integers(0, 256, (4000, 1024), dtype=np.uint8)
    weights, peaks = {f"model.layers.{i}.mlp.up_proj.weight": row for i, row in enumerate(flat)}, []
    with wp.Publisher(tmp_path / "stream") as publisher:
        for step in range(41):
            flat[step, 0] += 1
            publisher.publish(weights, step)
    for step in (2, 40):
        command = [
            CLI,
            "sync",
            tmp_path / "stream",
            tmp_path / str(step),
            f"--step={step}",
            "--json",
        ]
        peaks.append(int(subprocess.check_output([sys.executable, "-S", "-c", PEAK, *command])))
    assert wp.digest(tmp_path / "40") == wp.digest(weights)
    assert wp.inspect(tmp_path / "stream").links[-1].start == 40
    # A list for each patch would take 26 MB.
    assert peaks[1] - peaks[0] < 5000


@pytest.mark.parametrize("restarts", [False, True])
def test_a_head_that_is_set_back_past_pruned_versions_does_not_fork_the_stream(restarts, tmp_path):
    run = Run(tmp_path).publish(2)
    late = (tmp_path / "head").read_bytes()
    run.publish(3).publish(anchor=True)
    wp.prune(tmp_path, wp.Retention(versions=1, anchors=1, grace=0))
    (tmp_path / "head").write_bytes(late)
    if restarts:
        run.publisher = wp.Publisher(tmp_path)
    assert run.publish().join(tmp_path).version.sequence == 7
