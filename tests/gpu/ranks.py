"""Each of two ranks runs this, with its tensors on a GPU."""

import datetime
import sys
from pathlib import Path

import torch.distributed as dist

import weightpulse as wp
from support.devices import BACKEND, device_of
from support.weights import Trainer, bits, blank
from weightpulse.torch import Broadcaster, ShardedPublisher


def replicas(device, url, diff_on_device):
    trainer = Trainer(rows=2048)
    worker = device.on(blank(trainer.weights()))
    subscriber = wp.Subscriber(url, worker)
    with ShardedPublisher(url, dtype="bfloat16", diff_on_device=diff_on_device) as publisher:
        for step in range(4):
            trainer.step()
            masters = device.on(trainer.master)
            published = publisher.publish(iter(masters.items()) if step == 2 else masters, step)
            subscriber.sync()
            assert bits(worker) == bits(trainer.weights())
        if device.kind == "stand-in":
            pinned = [0, 0]
            dist.all_gather_object(pinned, device.counters.pinned)
            publisher.close()
            snapshots = sum(pinned) - 2 * device.counters.pinned
            assert snapshots == (0 if diff_on_device else published.dense_bytes)


def broadcast(device, diff_on_device):
    trainer, is_source = Trainer(), dist.get_rank() == 0
    broadcaster = Broadcaster(dtype="bfloat16", diff_on_device=diff_on_device)
    worker = device.on(blank(trainer.weights()))
    for step in range(4):
        expected = trainer.step()
        if step == 2:
            worker["norm"][0] += 1
        done = broadcaster.broadcast(device.on(trainer.master) if is_source else worker)
        assert done.repaired == ([1] if step in (0, 2) else [])
        assert is_source or bits(worker) == bits(expected)


if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), int(sys.argv[2])
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", (folder / "meet").as_uri(), timeout, 2, rank)
    with device_of(BACKEND) as gpu:
        for diff_on_device in (False, True):
            replicas(gpu, folder / str(diff_on_device), diff_on_device)
            broadcast(gpu, diff_on_device)
    dist.destroy_process_group()
