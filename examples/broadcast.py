"""Rank 0 trains, and the other ranks follow it over the process group.

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/broadcast.py
"""

import torch
import torch.distributed as dist

import weightpulse

dist.init_process_group("gloo")
is_trainer = dist.get_rank() == 0
torch.manual_seed(dist.get_rank())
model = torch.nn.Linear(1000, 1000, dtype=torch.float32 if is_trainer else torch.bfloat16)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)

broadcaster = weightpulse.torch.Broadcaster(src=0, dtype="bfloat16")
for step in range(20):
    if is_trainer:
        batch = torch.randn(8, 1000)
        (model(batch) - batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    sent = broadcaster.broadcast(model)
    if is_trainer:
        print(f"step {step}: {sent.bytes} bytes, and an anchor for ranks {sent.repaired}")
dist.destroy_process_group()
