"""Workers on other hosts, behind loss, delay, resets and a partition.

`make test-network` runs the long form.
"""

import json
import os
import subprocess
import sys
from pathlib import Path


def test_workers_end_identical_with_no_help(tmp_path):
    versions, partition = (200, 30) if os.environ.get("WEIGHTPULSE_LONG") else (30, 3)
    # All runs in new namespaces, so nothing outlives it and no packet can leave.
    isolate = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    if os.geteuid() != 0:
        isolate.append("--map-root-user")
    command = [
        *isolate,
        sys.executable,
        Path(__file__).with_name("hosts.py"),
        "origin",
        tmp_path,
        str(versions),
        str(partition),
    ]
    environment = {**os.environ, "no_proxy": "*", "PATH": os.environ["PATH"] + ":/usr/sbin:/sbin"}
    result = json.loads(subprocess.check_output(command, env=environment, timeout=600))
    print({name: value for name, value in result.items() if name not in ("trainer", "workers")})

    assert result["round_trip_seconds"] >= 0.2
    assert result["lost_packets"] > 0
    assert result["resets"] > 0
    assert result["partitioned_packets"] > 0
    assert len(result["workers"]) == 3
    for reports in result["workers"]:
        assert all(held == result["trainer"][step] for step, held in reports)
        steps = [step for step, _ in reports]
        assert steps == sorted(set(steps))
        assert steps[-1] == versions - 1
