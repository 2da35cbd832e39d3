"""The programs of test_bad_link.py. Each host is a network namespace.

origin -- far -- 100 ms each way -- near -- bridge -- three workers
"""

import hashlib
import json
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import ml_dtypes
import numpy as np

import weightpulse as wp

ORIGIN, PORT = "10.77.0.1", 8420
ELEMENTS = 100_000
LOSS = 'iifname "{}" numgen random mod 100 < 5 counter drop comment "lost"'


def sh(*commands):
    return "".join(subprocess.check_output(command, shell=True, text=True) for command in commands)


def filter_input(chain, *rules):
    body = "\n".join(["type filter hook input priority 0;", *rules])
    table = f"table inet {chain} {{ chain input {{ {body}\n}}\n}}\n"
    subprocess.run(["nft", "-f", "-"], input=table, text=True, check=True)


def packets(comment):
    return sum(map(int, re.findall(rf'packets (\d+).*"{comment}"', sh("nft list ruleset"))))


def sha256(array):
    return hashlib.sha256(array.tobytes()).hexdigest()


def build_link(folder):
    sh("ip link set lo up", "ip link add name site type bridge", "ip link set site up")
    for tap in ("near", "far"):
        sh(f"ip tuntap add {tap} mode tap", f"ip link set {tap} up")
    # The origin must answer for its address only on the far side of the delay.
    Path("/proc/sys/net/ipv4/conf/all/arp_ignore").write_text("1")
    sh("ip link set near master site", f"ip address add {ORIGIN}/24 dev far")
    quiet = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    switch = subprocess.Popen(
        ["vde_switch", "--hub", "--tap", "near", "--sock", folder / "vde"], **quiet
    )
    while not (folder / "vde/ctl").exists():
        assert switch.poll() is None
        time.sleep(0.02)
    delay = subprocess.Popen(["wirefilter", "-v", f"{folder}/vde:tap://far", "-d", "100"], **quiet)
    reset = (
        'iifname "far" tcp flags & (psh | syn) == psh numgen inc mod 20 == 7 '
        'counter reject with tcp reset comment "reset"'
    )
    filter_input("faults", LOSS.format("far"), reset)
    return switch, delay


def start_host(number, program, *arguments):
    """Return its process, and how long it took to connect to the origin."""
    command = ["unshare", "--net", sys.executable, __file__, program, str(number), *arguments]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    process.stdout.readline()
    sh(
        f"ip link add host{number} type veth peer name uplink netns {process.pid}",
        f"ip link set host{number} master site up",
    )
    print(file=process.stdin, flush=True)
    return process, float(process.stdout.readline())


def origin(folder, versions, partition):
    folder, versions = Path(folder), int(versions)
    _link = build_link(folder)
    rng = np.random.default_rng(0)
    master, hashes, healed_at = rng.normal(0, 0.02, ELEMENTS).astype(np.float32), [], None
    with (
        wp.Publisher(folder / "stream", dtype="bfloat16") as publisher,
        wp.Server(folder / "stream", host=ORIGIN, port=PORT, public=True),
    ):
        workers = [start_host(number, "worker", str(versions - 1)) for number in (0, 1)]
        for step in range(versions):
            master += rng.normal(0, 2.4e-7, ELEMENTS).astype(np.float32)
            hashes.append(sha256(master.astype(ml_dtypes.bfloat16)))
            publisher.publish({"w": master}, step=step)
            if step == versions // 4:
                workers.append(start_host(2, "worker", str(versions - 1)))
            if step == versions // 3:
                filter_input("partition", 'iifname "far" counter drop comment "partitioned"')
                sh(
                    "nft 'add chain inet partition out { type filter hook output priority 0; }'",
                    "nft add rule inet partition out oifname far drop",
                )
                healed_at = time.monotonic() + float(partition)
            if healed_at and time.monotonic() > healed_at:
                partitioned, healed_at = packets("partitioned"), None
                sh("nft delete table inet partition")
            time.sleep(0.3)
        finished = time.monotonic()
        reports = [json.loads(process.communicate()[0]) for process, _ in workers]
        settled = time.monotonic() - finished
    result = {
        "trainer": hashes,
        "workers": reports,
        "versions_held": list(map(len, reports)),
        "settled_seconds": settled,
        "round_trip_seconds": min(trip for _, trip in workers),
        "lost_packets": packets("lost"),
        "resets": packets("reset"),
        "partitioned_packets": partitioned,
    }
    print(json.dumps(result))


def plug_in(number):
    print(flush=True)
    input()
    sh(
        "ip link set lo up",
        f"ip address add 10.77.0.{10 + int(number)}/24 dev uplink",
        "ip link set uplink up",
    )
    filter_input("faults", LOSS.format("uplink"))
    started = time.monotonic()
    while socket.socket().connect_ex((ORIGIN, PORT)) != 0:
        assert time.monotonic() < started + 60
    print(time.monotonic() - started, flush=True)


def idle(number):
    plug_in(number)
    sys.stdin.read()


def worker(number, last_step):
    plug_in(number)
    url = f"http://{ORIGIN}:{PORT}"
    relay = wp.Server(url) if number == "1" else None
    weights, reports = np.zeros(ELEMENTS, ml_dtypes.bfloat16), []
    subscriber = wp.Subscriber(relay.url if relay else url, {"w": weights})
    while not reports or reports[-1][0] != int(last_step):
        subscriber.fetch(timeout=120).commit()
        reports.append((subscriber.version.step, sha256(weights)))
    print(json.dumps(reports))


if __name__ == "__main__":
    {"origin": origin, "idle": idle, "worker": worker}[sys.argv[1]](*sys.argv[2:])
