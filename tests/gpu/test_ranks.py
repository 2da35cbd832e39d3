import os
import sys
from pathlib import Path

import pytest

from support.programs import ROOT, running


@pytest.mark.slow
def test_sharded_publishing_and_broadcasts(tmp_path):
    command = [sys.executable, Path(__file__).with_name("ranks.py"), tmp_path]
    path = os.pathsep.join([str(ROOT / "tests"), *sys.path])
    environment = os.environ | {"PYTHONPATH": path, "GLOO_SOCKET_IFNAME": "lo"}
    with running(*command, 0, env=environment) as one, running(*command, 1, env=environment) as two:
        assert (one.wait(300), two.wait(300)) == (0, 0)
