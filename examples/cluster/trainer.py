"""Asynchronous GRPO with bounded staleness, under FSDP2. Start one process for each rank.

The trainer only publishes, and the servers follow the stream by themselves. Training goes on until
the file `stop` appears in the run's folder.
"""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer

import checkpoints
import weightpulse
from grpo import Group, padded_replies, policy_loss
from journal import Journal
from rollouts import Rollouts


def load_sharded(folder: Path, device: str) -> Any:
    """The master weights are FP32. Passes use them rounded to BF16, as the servers do."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    precision = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    for module in (*model.base_model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=precision, reshard_after_forward=False)
    return model


def learn(model: Any, optimizer: torch.optim.Optimizer, group: Group) -> None:
    replies = padded_replies(group, model.device)
    prompts = torch.tensor([group.prompt] * len(replies), device=model.device)
    tokens = torch.cat([prompts, replies[:, :-1]], dim=1)
    logits = model(tokens, logits_to_keep=replies.shape[1], use_cache=False).logits
    torch.autograd.backward(policy_loss(logits.float(), group))
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


def from_rank_0(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call the function on rank 0 alone, and give its result to every rank."""
    result = [function(*arguments) if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(result)
    return result[0]


def train(arguments: argparse.Namespace) -> None:
    rank, folder = dist.get_rank(), arguments.folder
    model = load_sharded(arguments.model, arguments.device)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=arguments.lr, weight_decay=0, fused=True)
    first_step = checkpoints.resume(folder / "checkpoints", model, optimizer)
    journal = Journal(folder)
    rollouts = Rollouts(arguments.servers if rank == 0 else [], tokenizer, journal)

    # Every version is kept, since the checks at the end look them up.
    with weightpulse.torch.ShardedPublisher(
        arguments.url, dtype="bfloat16", files=arguments.model, retention=None
    ) as publisher:
        for step in itertools.count(first_step):
            started = time.monotonic()
            published = publisher.publish(model, step)
            stall = time.monotonic() - started
            if from_rank_0((folder / "stop").exists):
                break

            # A resume begins a new epoch of the stream: steps go back, and sequence numbers go on.
            # The versions just before it are abandoned steps, so their rollouts are never taken.
            oldest = published.sequence - min(arguments.staleness, step - first_step)
            batch = [from_rank_0(rollouts.take, oldest) for _ in range(dist.get_world_size())]
            learn(model, optimizer, batch[rank].group)

            if rank == 0:
                journal.write(
                    "step",
                    step=step,
                    sequence=published.sequence,
                    learnt_from=sorted({version for each in batch for version in each.versions}),
                    reward=statistics.fmean(r for each in batch for r in each.group.rewards),
                    bytes=published.bytes,
                    dense_bytes=published.dense_bytes,
                    stall=stall,
                )
            if (step + 1) % checkpoints.EVERY == 0:
                checkpoints.save(folder / "checkpoints", model, optimizer, step + 1)
    checkpoints.export(folder / "final", model, tokenizer)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, required=True, help="a checkpoint's folder")
    parser.add_argument("--url", required=True, help="the stream to publish to")
    parser.add_argument("--servers", nargs="+", required=True, help="their HTTP addresses")
    parser.add_argument("--folder", type=Path, required=True, help="for checkpoints and events")
    parser.add_argument("--staleness", type=int, required=True, help="in steps, at most")
    parser.add_argument("--lr", type=float, required=True)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    given = parser.parse_args()
    dist.init_process_group("gloo" if given.device == "cpu" else "cpu:gloo,cuda:nccl")
    train(given)
    dist.destroy_process_group()
