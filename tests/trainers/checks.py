"""What is asked of every trainer."""

import ctypes
import re
from pathlib import Path

import torch.distributed as dist

import weightpulse as wp
from support.weights import bits, blank

M_MMAP_THRESHOLD = -3
LARGE = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 32}


class Workers:
    """One follows from the first step, and one joins at the sixth."""

    def __init__(self, url):
        self._url, self._all, self.steps = url, [], []

    def check(self, step, expected, **options):
        if len(self._all) < 1 + (step >= 6):
            held = blank(expected)
            self._all.append((held, wp.Subscriber(self._url, held, **options)))
        wanted = bits(expected)
        for held, subscriber in self._all:
            assert subscriber.sync(timeout=60, step=step).version.step == step
            wrong = [name for name, each in bits(held).items() if each != wanted[name]]
            assert not wrong, (step, wrong)
        self.steps.append(step)

    def finish(self):
        info = wp.inspect(self._url)
        assert self.steps[-1] == 10
        assert len({version.digest for version in info.versions}) > 10
        assert [link.end for link in info.links if link.start == 0][:1] == [1]
        assert {link.end for link in info.links if link.start} == set(range(2, len(self.steps) + 1))


def resident(field):
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def report_memory(label, own_bytes, publish):
    """Tell how far this rank's memory rose while `publish` made a publisher and used it.

    glibc is told to give large blocks back, or the trainer's own freed copies would count too.
    """
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 128 << 10)
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    publish()
    rise = (resident("VmHWM") - before) / own_bytes
    return f"measured: {label}, rank {dist.get_rank()}: {rise:.2f} x its {own_bytes / 1e6:.0f} MB"
