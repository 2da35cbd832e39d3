"""The shipped alert rules and the metrics that they read, as Prometheus's own tool judges them."""

import json
import re
import subprocess
import urllib.request

import numpy as np
import pytest

import weightpulse as wp
from support.programs import PROMTOOL, ROOT, cli, cli_json, wait_for

RULES = ROOT / "examples/alerts.yml"
HEALTHY = {"dead": 0, "lag": 0, "error": 0, "ready": 1, "pause_seconds": 0.02, "pinned": 0}


def promtool(*arguments, **options):
    done = subprocess.run([PROMTOOL, *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("values", "age", "firing"),
    [
        ({}, 60, None),
        ({"dead": 1, "lag": 9, "error": 1}, 60, "WorkerDead"),
        ({"lag": 9}, 60, "WorkerBehind"),
        ({"lag": 9, "pinned": 1}, 60, None),
        ({"error": 1}, 60, "WorkerFailing"),
        ({"ready": 0}, 60, "ServerUnready"),
        ({"pause_seconds": 8}, 60, "PausesAreLong"),
        ({}, 4000, "TrainerSilent"),
    ],
)
def test_each_trouble_fires_its_alert_alone(tmp_path, values, age, firing):
    series = {f'weightpulse_worker_{n}{{name="w"}}': v for n, v in (HEALTHY | values).items()}
    series["weightpulse_head_age_seconds"] = age
    expected = [{"labels": f'{{alertname="Weightpulse{firing}"}}', "value": 1}] if firing else []
    query = 'count by (alertname) (ALERTS{alertstate="firing"})'
    case = {
        "interval": "1m",
        "input_series": [{"series": n, "values": f"{v}+0x20"} for n, v in series.items()],
        "promql_expr_test": [{"expr": query, "eval_time": "20m", "exp_samples": expected}],
    }
    (tmp_path / "case.yml").write_text(json.dumps({"rule_files": [str(RULES)], "tests": [case]}))
    promtool("check", "rules", RULES)
    promtool("test", "rules", tmp_path / "case.yml")


@pytest.mark.parametrize("is_relay", [False, True])
def test_a_dead_worker_shows_until_it_is_forgotten(tmp_path, is_relay):
    weights, name = {"w": np.zeros(64, np.float32)}, 'a "b" \\'
    publisher = wp.Publisher(tmp_path)
    publisher.publish({"w": weights["w"] + 1}, 0)
    with wp.Server(tmp_path) as origin, wp.Server(origin.url if is_relay else tmp_path) as server:

        def metrics():
            return urllib.request.urlopen(f"{server.url}/metrics").read().decode()

        def shown(metric):
            return re.findall(rf"^weightpulse_worker_{metric}{{.*}} (.*)", metrics(), re.MULTILINE)

        worker = wp.Subscriber(server.url, weights, name=name)
        downloaded = worker.sync().bytes
        assert publisher.wait_for(1, timeout=30)
        assert (shown("bytes"), shown("dead"), shown("error")) == ([str(downloaded)], ["0"], ["0"])
        assert "only a dead worker" in cli("forget", tmp_path, name, code=10).stderr
        del worker
        wait_for(lambda: [each.is_dead for each in publisher.workers()] == [True])
        assert (shown("dead"), shown("error")) == (["1"], ["1"])
        promtool("check", "metrics", input=metrics())
        assert [each["dead"] for each in cli_json("status", tmp_path)["workers"]] == [True]
        assert "current workers: 0 of 1" in cli("status", tmp_path).stdout
        assert not publisher.wait_for(1, workers=1, timeout=0)

        with pytest.raises(wp.NotFound, match="no worker"):
            wp.forget(tmp_path, "other")
        assert wp.forget(server.url if is_relay else tmp_path) == [name]
        wait_for(lambda: publisher.workers() == [])
        assert shown("dead") == []
        assert cli_json("forget", tmp_path) == {"forgotten": []}
