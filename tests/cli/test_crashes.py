"""Real processes, with each of their file operations made to go wrong in turn."""

import contextlib
import itertools
import json
import os
import shutil
import signal
import subprocess

import gguf
import pytest
import safetensors.torch

import weightpulse as wp
from support import ggufs
from support.folders import contents, save
from support.programs import CLI, ROOT, cli, isolated, running

pytestmark = pytest.mark.slow

INJECT = ROOT / "build/release/tests/libweightpulse_inject.so"
every_kind = pytest.mark.parametrize("kind", ["kill", "EIO", "full", "short", "cut"])


def run_with_fault(kind, number, arguments):
    """Return the exit code, or None if the command ends before that operation."""
    variables = {**os.environ, "LD_PRELOAD": str(INJECT), "INJECT": kind, "INJECT_AT": str(number)}
    result = subprocess.run(
        [CLI, *map(str, arguments), "--threads=1"],
        env=variables,
        capture_output=True,
        text=True,
        timeout=60,
    )
    allowed = {"kill": {-signal.SIGKILL}, "power": {-signal.SIGKILL}, "short": {0}}.get(
        kind, {0, 8}
    )
    if "injected" not in result.stderr:
        assert result.returncode == 0, result.stderr
        return None
    assert result.returncode in allowed, result.stderr
    return result.returncode


def each_fault(kind, folder, *arguments):
    """Yield after each faulty run, starting every time from the folder as it is now."""
    start, failures = folder.with_name("start"), 0
    shutil.copytree(folder, start)
    for number in itertools.count(1):
        code = run_with_fault(kind, number, arguments)
        if code is None:
            break
        failures += code != 0
        yield number, code
        shutil.rmtree(folder)
        shutil.copytree(start, folder)
    print(f"{arguments[0]}, {kind}: {number - 1} operations, {failures} runs ended")
    assert failures or kind == "short"


def model_of(folder):
    """Without the copies of the side files that a first sync overwrites."""
    copies = ("replaced-model", ".weightpulse.aside")
    return {name: data for name, data in contents(folder).items() if not name.startswith(copies)}


def head_of(stream, scratch):
    shutil.rmtree(scratch, ignore_errors=True)
    wp.sync(stream, scratch)
    return wp.digest(scratch)


@every_kind
def test_a_publish_leaves_the_old_head_or_the_new(kind, steps, tmp_path):
    stream, digests = tmp_path / "stream", [wp.digest(file) for file, _ in steps]
    wp.publish(steps[0][1], stream, 0)
    for _, code in each_fault(kind, stream, "publish", steps[1][1], stream, "--step=1"):
        assert head_of(stream, tmp_path / "worker") in (digests[:2] if code else digests[1:2])
        wp.publish(steps[2][1], stream, 2)
        assert wp.verify(stream).versions[-1].digest == digests[2]


@every_kind
def test_a_sync_leaves_the_old_weights_or_the_new_also_if_its_recovery_fails(kind, steps, tmp_path):
    stream, folder, digests = (
        tmp_path / "stream",
        tmp_path / "worker",
        [wp.digest(file) for file, _ in steps],
    )
    for step in (0, 1):
        wp.publish(steps[step][1], stream, step)
    shutil.copytree(steps[0][1], folder)
    for number, code in each_fault(kind, folder, "sync", stream, folder):
        assert wp.digest(folder) in (digests[:2] if code else digests[1:2])
        if (folder / "config.json").exists():
            step = json.loads((folder / "config.json").read_text())["step"]
            assert wp.digest(folder) == digests[step]
        run_with_fault(kind, number // 2 + 1, ["sync", stream, folder])
        assert wp.digest(folder) in digests[:2]
        wp.sync(stream, folder)
        assert wp.digest(folder) == digests[1]
        assert json.loads((folder / "replaced-model/config.json").read_text())["step"] == 0
        assert sorted(
            name for name in os.listdir(folder) if not name.startswith("replaced-model")
        ) == [
            ".weightpulse.json",
            "config.json",
            "model.safetensors",
            "optimizer.pt",
        ]


@pytest.mark.parametrize("kind", ["power", "EIO", "full", "short"])
def test_a_write_in_place_is_finished_from_its_journal_with_no_anchor(kind, steps, tmp_path):
    stream, digests = tmp_path / "stream", [wp.digest(file) for file, _ in steps]
    for step in (0, 1):
        wp.publish(steps[step][1], stream, step)
    folder, mixtures = shutil.copytree(steps[0][1], tmp_path / "worker"), 0
    arguments = ["sync", stream, folder, "--in-place"]
    for number, code in each_fault(kind, folder, *arguments):
        held = {}
        with contextlib.suppress(safetensors.SafetensorError):
            shards = sorted(folder.glob("*.safetensors"))
            held = {n: t for shard in shards for n, t in safetensors.torch.load_file(shard).items()}
        if held:
            assert wp.digest(held) in digests[:2]
        else:
            mixtures += 1
            with pytest.raises(wp.CorruptData, match="cut short"):
                wp.digest(folder)
        if (folder / "config.json").exists() or not code:
            step = json.loads((folder / "config.json").read_text())["step"]
            assert wp.digest(folder) == digests[step]
            assert code or step == 1
        run_with_fault(kind, number // 2 + 1, arguments)
        assert not wp.sync(stream, folder, in_place=number % 2 == 0).from_anchor
        assert wp.digest(folder) == digests[1]
        assert [name for name in os.listdir(folder) if name[0] == "."] == [".weightpulse.json"]
    assert mixtures or kind == "short"


@pytest.mark.parametrize(
    ("kind", "split", "flags"),
    [
        ("power", 0, ["--in-place"]),
        ("power", 1, ["--in-place"]),
        ("EIO", 0, ["--in-place"]),
        ("full", 0, ["--in-place"]),
        ("power", 0, []),
    ],
)
def test_a_gguf_is_whole_or_does_not_load_and_is_finished_offline(kind, split, flags, tmp_path):
    stream, wholes = tmp_path / "stream", []
    for step in (0, 1):
        (tmp_path / str(step)).mkdir()
        first = ggufs.write(tmp_path / f"{step}/m.gguf", step, rows=200, split_max_tensors=split)
        wp.publish(first, stream, step)
        wholes.append(ggufs.files(first.parent))
    folder, unfinished = shutil.copytree(tmp_path / "0", tmp_path / "worker"), 0
    held = folder / first.name
    arguments = ["sync", stream, held, *flags]
    for number, code in each_fault(kind, folder, *arguments):
        if ggufs.files(folder) not in (wholes if code else wholes[1:]):
            unfinished += 1
            with pytest.raises(ValueError, match="magic"):
                gguf.GGUFReader(held)
            with pytest.raises(wp.CorruptData, match="cut short"):
                wp.digest(held)
            run_with_fault(kind, number // 2 + 1, arguments)
            assert "offers nothing" in cli("sync", tmp_path / "no stream", held, code=11).stderr
            assert ggufs.files(folder) == wholes[1]
        assert not wp.sync(stream, held, in_place=bool(flags)).from_anchor
        assert ggufs.files(folder) == wholes[1]
        assert len(list(folder.rglob("*"))) == len(wholes[1]) + 2
    assert bool(unfinished) == bool(flags)


@pytest.mark.parametrize(
    ("kind", "model", "options"),
    [("kill", "embedder", []), ("kill", "sharded", ["--as-published"]), ("EIO", "pipeline", [])],
)
def test_an_update_of_several_files_leaves_no_mixture_that_loads(kind, model, options, tmp_path):
    stream, saved = tmp_path / "stream", [save(tmp_path / str(n), model, n) for n in range(2)]
    for step in range(2):
        wp.publish(saved[step], stream, step)
    cli("sync", stream, tmp_path / "new", *options)
    wholes = [contents(saved[0]), contents(tmp_path / "new")]
    gate = "model_index.json" if model == "pipeline" else "config.json"
    folder = shutil.copytree(saved[0], tmp_path / "worker")
    for _ in each_fault(kind, folder, "sync", stream, folder, *options):
        if model_of(folder) not in wholes:
            assert not (folder / gate).exists()
            with pytest.raises(wp.Error):
                wp.publish(folder, tmp_path / "onward", 0)
            with contextlib.suppress(wp.Error):
                assert wp.digest(folder) in map(wp.digest, saved)
        wp.sync(stream, folder, as_published=bool(options))
        assert model_of(folder) == wholes[1]


@pytest.mark.parametrize("kind", ["kill", "EIO", "full"])
def test_no_fault_loses_a_model_that_is_being_set_aside(kind, steps, tmp_path):
    stream, folder = tmp_path / "stream", shutil.copytree(steps[2][1], tmp_path / "worker")
    wp.publish(steps[0][1], stream, 0)
    mine = set(contents(folder).values())
    for _ in each_fault(kind, folder, "sync", stream, folder):
        wp.sync(stream, folder)
        assert wp.digest(folder) == wp.digest(steps[0][0])
        assert mine <= set(contents(folder).values())


@every_kind
def test_a_prune_leaves_every_offered_version(kind, steps, tmp_path):
    stream = tmp_path / "stream"
    for step in range(4):
        wp.publish(steps[step % 3][0], stream, step, anchor=step == 2)
    arguments = ["--keep-versions=1", "--keep-anchors=1", "--grace=0"]
    for _, code in each_fault(kind, stream, "prune", stream, *arguments):
        offered = wp.verify(stream).versions
        assert len(offered) in ((2, 4) if code else (2,))
        for version in offered:
            assert wp.sync(
                stream, tmp_path / "worker", step=version.step
            ).version.digest == wp.digest(steps[version.step % 3][0])
        shutil.rmtree(tmp_path / "worker")


@every_kind
def test_an_apply_gives_the_whole_output_or_none(kind, steps, tmp_path):
    out = tmp_path / "outputs/model"
    out.parent.mkdir()
    cli("diff", steps[0][0], steps[1][0], "-o", tmp_path / "patch")
    for _, code in each_fault(
        kind, out.parent, "apply", steps[0][1], tmp_path / "patch", "-o", out
    ):
        assert (code and not out.exists()) or wp.digest(out) == wp.digest(steps[1][0])


def test_simultaneous_syncs_do_not_interleave(steps, tmp_path):
    for step in range(3):
        wp.publish(steps[step][1], tmp_path / "stream", step)
    for attempt in range(5):
        folder = tmp_path / f"worker-{attempt}"
        with contextlib.ExitStack() as stack:
            commands = [
                [CLI, "sync", tmp_path / "stream", folder, f"--step={step % 3}"]
                for step in range(6)
            ]
            processes = [
                stack.enter_context(running(*command, stdout=subprocess.DEVNULL))
                for command in commands
            ]
            assert [process.wait(60) for process in processes] == [0] * 6
        step = json.loads((folder / "config.json").read_text())["step"]
        assert wp.digest(folder) == wp.digest(steps[step][0])


def test_a_replaced_file_keeps_its_permissions(steps, tmp_path):
    weights = tmp_path / "worker/model.safetensors"
    for step in (0, 1):
        wp.publish(steps[step][0], tmp_path / "stream", step)
    wp.sync(tmp_path / "stream", weights.parent, step=0)
    weights.chmod(0o640)
    assert wp.sync(tmp_path / "stream", weights.parent).patches == 1
    assert weights.stat().st_mode & 0o777 == 0o640


def test_a_disk_that_really_fills(steps, tmp_path):
    script = """
        mount -t tmpfs -o size=400k disk "$1" && cd "$1" || exit 1
        "$0" publish "$2" stream --step 0 && "$0" sync stream worker || exit 1
        cat /dev/zero > ballast
        "$0" publish "$3" stream --step 1; test $? = 8 || exit 1
        rm ballast; "$0" publish "$3" stream --step 1; cat /dev/zero > ballast
        "$0" sync stream worker; test $? = 8 || exit 1
        "$0" digest worker
        rm ballast; "$0" sync stream worker >&2 && "$0" digest worker
    """
    (tmp_path / "disk").mkdir()
    output = isolated("sh", "-c", script, CLI, tmp_path / "disk", steps[0][1], steps[1][1])
    assert output.split()[-2:] == [wp.digest(steps[step][0]) for step in (0, 1)]
