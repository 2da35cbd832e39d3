import subprocess
import sys

import pytest

PROGRAM = """
import os, re, numpy as np, weightpulse as wp

def usage():
    resident = int(re.findall(r"VmRSS:\\s*(\\d+)", open("/proc/self/status").read())[0])
    return resident, len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))

trainer, worker = np.zeros(20_000, np.uint16), np.zeros(20_000, np.uint16)
publisher = wp.Publisher("memory://long", background=True, retention=wp.Retention(20, 2, 0))
subscriber = wp.Subscriber("memory://long", {"w": worker}, after_commit=repr)
rng = np.random.default_rng(0)
for step in range(10_000):
    trainer[rng.integers(0, 20_000, 200)] += 1
    publisher.publish({"w": trainer}, step)
    publisher.flush()
    subscriber.fetch().commit()
    assert trainer.tobytes() == worker.tobytes()
    if step in (1_999, 9_999):
        print(*usage())
"""

pytestmark = pytest.mark.slow


def test_memory_is_flat_over_ten_thousand_versions():
    lines = subprocess.check_output([sys.executable, "-c", PROGRAM], text=True).splitlines()
    early, late = ([int(word) for word in line.split()] for line in lines)
    print(f"resident kB: {early[0]} at 2,000 versions and {late[0]} at 10,000")
    assert late[0] - early[0] < 1024  # A leak of 128 bytes a version would exceed this.
    assert late[1] == early[1]
    assert late[2] <= early[2] + 1
