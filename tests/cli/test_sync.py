import json
import shutil
import signal
import subprocess

import weightpulse as wp
from support.mock_server import mock_server
from support.programs import CLI, cli, cli_json, running, wait_for


def test_publish_and_sync_carry_weights_and_side_files(steps, tmp_path):
    stream, folder = tmp_path / "a stream", tmp_path / "deep" / "worker"
    (steps[0][1] / "vocab.txt").write_text("only in the first version")
    for step, (file, checkpoint) in enumerate(steps):
        base = ["--base", steps[0][0]] if step == 2 else []
        published = cli_json("publish", checkpoint, stream.as_uri(), "--step", f"0{step}0", *base)
        synced = cli_json("sync", stream, folder)
        assert (published["is_anchor"], synced["from_anchor"], synced["step"]) == (
            step == 0,
            step == 0,
            10 * step,
        )
        assert wp.digest(folder) == wp.digest(file)
        assert json.loads((folder / "config.json").read_text()) == {"step": step}
    assert {path.name for path in folder.iterdir()} == {
        ".weightpulse.json",
        "config.json",
        "model.safetensors",
    }
    assert "already held" in cli("sync", stream, folder).stdout
    cli("sync", stream, folder, "--step", 10)
    assert wp.digest(folder) == wp.digest(steps[1][0])
    assert [version["step"] for version in cli_json("inspect", stream)["versions"]] == [0, 10, 20]


def test_a_folder_is_repaired(steps, tmp_path):
    stream, folder = tmp_path / "stream", tmp_path / "worker"
    weights = folder / "model.safetensors"
    cli("publish", steps[0][0], stream, "--step", 0)
    cli("sync", stream, folder)
    good = weights.read_bytes()
    for step, bad in enumerate([good[:-1] + bytes([good[-1] ^ 1]), good[:100]], 1):
        for publish_first in (False, True):
            if publish_first:
                cli("publish", steps[step][0], stream, "--step", step)
            weights.write_bytes(bad)
            assert cli_json("sync", stream, folder)["repaired"]
            assert wp.digest(folder) == wp.digest(steps[step if publish_first else step - 1][0])


def test_a_cached_start_model_needs_no_anchor_and_its_blobs_stay(steps, tmp_path):
    stream, folder = tmp_path / "stream", tmp_path / "snapshot"
    folder.mkdir()
    for blob in steps[0][1].iterdir():
        (folder / blob.name).symlink_to(blob)
    for step in (0, 1):
        cli("publish", steps[step][1], stream, "--step", step)
    assert not cli_json("sync", stream, folder)["from_anchor"]
    assert [path.name for path in folder.glob("*.safetensors*")] == ["model.safetensors"]
    assert (wp.digest(folder), wp.digest(steps[0][1])) == (
        wp.digest(steps[1][0]),
        wp.digest(steps[0][0]),
    )
    assert (steps[0][1] / "config.json").read_text() == '{"step": 0}'


def test_keys_merge_prune_and_doctor(steps, tmp_path):
    stream, folder, run = tmp_path / "stream", tmp_path / "worker", tmp_path / "keys" / "run"
    cli("keygen", run)
    assert (
        run.with_suffix(".key").stat().st_mode & 0o077
        == run.with_suffix(".secret").stat().st_mode & 0o077
        == 0
    )
    writer = ["--sign-key", f"{run}.key", "--secret", f"{run}.secret"]
    reader = ["--trust", f"{run}.pub", "--secret", f"{run}.secret"]
    assert cli_json("doctor", stream)["ok"]
    for step, (file, _) in enumerate(steps):
        cli("publish", file, stream, "--step", step, *writer)
        if step == 1:
            shutil.copytree(stream, tmp_path / "rolled back")
    cli("sync", stream, folder, code=11)
    cli("sync", *reader, stream, folder)
    assert "rollback" in cli("sync", tmp_path / "rolled back", folder, *reader, code=11).stderr
    assert "old" in cli("sync", stream, folder, "--max-age", 0.001, *reader, code=11).stderr
    assert wp.digest(folder) == wp.digest(steps[2][0])

    added = cli_json("merge", stream, "--span", 2, "--anchor", *writer)["added"]
    assert [(link["start"], link["end"]) for link in added] == [(1, 3), (0, 3)]
    tight = ["--keep-versions", 1, "--keep-anchors", 1, *writer]
    assert cli_json("prune", stream, *tight) == {"oldest": 3, "removed": [], "dry_run": False}
    cli("sync", stream, folder, "--step", 0, *reader, code=3)
    assert cli_json("prune", stream, "--grace", 0, *tight)["removed"]
    assert cli_json("verify", stream, *reader)["digest"] == wp.digest(folder)


def test_follow_runs_its_hooks_until_they_succeed_and_stops_on_a_signal(steps, tmp_path):
    stream, folder, log, posts = tmp_path / "stream", tmp_path / 'a "worker"', tmp_path / "log", []

    def engine(request):
        posts.append(json.loads(request.body))
        request.reply(200, json.dumps({"success": len(posts) != 2}).encode())

    command = f'echo $WEIGHTPULSE_STEP $({CLI} digest "$WEIGHTPULSE_DIR") >> {log}'
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with (
        mock_server(engine) as url,
        running(
            CLI,
            "sync",
            stream,
            folder,
            "--follow",
            "--json",
            "--exec",
            command,
            "--post",
            url,
            **pipes,
        ) as follower,
    ):
        for step, posted in enumerate([1, 3, 4]):
            cli("publish", steps[step][0], stream, "--step", step)
            wait_for(lambda posted=posted: len(posts) == posted)
        follower.send_signal(signal.SIGTERM)
        assert follower.wait(30) == 0
        lines = [json.loads(line) for line in follower.stdout]
        assert "success" in follower.stderr.read()
    assert [(post["step"], post["model_path"]) for post in posts] == [
        (step, str(folder)) for step in (0, 1, 1, 2)
    ]
    assert set(log.read_text().splitlines()) == {
        f"{step} {wp.digest(steps[step][0])}" for step in range(3)
    }
    assert [(line["step"], line["bytes"] > 0, line["lag_seconds"] >= 0) for line in lines] == [
        (step, True, True) for step in range(3)
    ]
    assert "status 7" in cli("sync", stream, folder, "--exec", "exit 7", code=8).stderr
