"""An FSDP2 trainer whose ranks each publish their own shards.

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/fsdp_trainer.py /tmp/fsdp-run
"""

import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import weightpulse

dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.Sequential(
    torch.nn.Linear(1000, 1001), torch.nn.GELU(), torch.nn.Linear(1001, 1000)
)
fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)

with weightpulse.torch.ShardedPublisher(sys.argv[1], dtype="bfloat16") as publisher:
    for step in range(20):
        batch = torch.randn(8, 1000)
        (model(batch) - batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        published = publisher.publish(model, step=step)
        if dist.get_rank() == 0:
            print(f"step {step}: {published.bytes} bytes in place of {published.dense_bytes}")
dist.destroy_process_group()
