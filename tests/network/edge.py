"""The programs of test_edge.py, on the link of hosts.py."""

import contextlib
import filecmp
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np

import weightpulse as wp
from network import hosts
from support.programs import ROOT, wait_for

DEVICE = ROOT / "examples/edge/device.sh"
QUESTION = {"prompt": "17 + 25 =", "n_predict": 8, "temperature": 0, "n_probs": 5}


class Device:
    """A host that runs the example. Its files outlive a power cut, and its processes do not."""

    def __init__(self, file):
        self.file, self.follower = file, None
        self.host, _ = hosts.start_host(0, "idle")
        self.enter = ["nsenter", f"--net=/proc/{self.host.pid}/ns/net"]

    def start(self):
        url = f"http://{hosts.ORIGIN}:{hosts.PORT}"
        command = [*self.enter, DEVICE, "follow", self.file, url]
        self.follower = subprocess.Popen(command, stdout=sys.stderr, start_new_session=True)

    def server(self):
        return int(Path(f"{self.file}.pid").read_text())

    def cut_power(self):
        os.killpg(self.follower.pid, signal.SIGKILL)
        self.follower.wait()
        os.kill(self.server(), signal.SIGKILL)

    def received(self):
        lines = Path(f"/proc/{self.host.pid}/net/dev").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if "uplink" in line)

    def answer_at(self, version):
        def answer():
            assert self.follower.poll() is None
            with contextlib.suppress(subprocess.CalledProcessError):
                return filecmp.cmp(self.file, version, False) and ask(self.enter, self.file)

        return wait_for(answer, seconds=400, period=1)


def ask(prefix, file):
    reply = subprocess.check_output([*prefix, DEVICE, "ask", file, json.dumps(QUESTION)])
    return json.loads(reply)["completion_probabilities"]


def fresh_answer(file):
    subprocess.run([DEVICE, "resume", file], check=True)
    return ask([], file)


def run(folder):
    versions, stream = sorted(folder.glob("step-*.gguf")), folder / "edge"
    _link = hosts.build_link(folder)
    wp.publish(versions[0], stream, 0)

    def publish(step):
        return wp.publish(versions[step], stream, step, base=versions[step - 1]).bytes

    with wp.Server(stream, host=hosts.ORIGIN, port=hosts.PORT, public=True):
        device = Device(shutil.copy(versions[0], folder / "model.gguf"))
        inode = device.file.stat().st_ino
        device.start()
        answers = [device.answer_at(versions[0])]

        # The patch would otherwise arrive in one burst.
        hosts.sh("tc qdisc add dev host0 root tbf rate 16kbit burst 2kb limit 100kb")
        received, size = device.received(), publish(1)
        wait_for(lambda: device.received() > received + size // 3, seconds=400)
        device.cut_power()
        assert device.received() < received + size
        assert filecmp.cmp(device.file, versions[0], False)
        hosts.sh("tc qdisc del dev host0 root")
        device.start()
        answers.append(device.answer_at(versions[1]))

        old, new, held = (np.memmap(path, mode="r") for path in (*versions[1:3], device.file))
        watched = np.flatnonzero(old != new)
        publish(2)
        wait_for(lambda: (held[watched] != old[watched]).any(), seconds=400, period=0.001)
        device.cut_power()
        assert (held[watched] != new[watched]).any()
        torn = subprocess.run([*device.enter, DEVICE, "resume", device.file], capture_output=True)
        assert torn.returncode != 0
        assert "invalid magic" in Path(f"{device.file}.log").read_text()
        device.start()
        answers.append(device.answer_at(versions[2]))

        server = device.server()
        for step in range(3, len(versions)):
            publish(step)
            answers.append(device.answer_at(versions[step]))
        assert (device.server(), device.file.stat().st_ino) == (server, inode)
    fresh = fresh_answer(versions[-1])
    print(json.dumps({"answers": answers, "fresh": fresh, "lost": hosts.packets("lost")}))


if __name__ == "__main__":
    run(Path(sys.argv[1]))
