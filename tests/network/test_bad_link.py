"""Workers on other hosts, behind loss, delay, resets and a partition.

`make test-network` runs the long form.
"""

import json
import os
import sys
from pathlib import Path

from support.programs import isolated


def test_workers_end_identical_with_no_help(tmp_path):
    versions, partition = (200, 30) if os.environ.get("WEIGHTPULSE_LONG") else (30, 3)
    hosts = Path(__file__).with_name("hosts.py")
    result = json.loads(isolated(sys.executable, hosts, "origin", tmp_path, versions, partition))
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
