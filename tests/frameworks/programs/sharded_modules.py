"""Modules under FSDP and DDP give the checkpoint that one process would save."""

import copy
import logging
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor
from transformers import core_model_loading as loading

import weightpulse as wp
from support.models import build, held, logits, nudge, rearranged
from weightpulse.torch import Broadcaster, ShardedPublisher


def sharded(model, mesh):
    model = copy.deepcopy(model)
    layers = [each for each in model.modules() if type(each).__name__.endswith("DecoderLayer")]
    for part in (*layers, model):
        fully_shard(part, mesh=mesh)
    return model


@torch.no_grad()
def train(*models):
    for model in models:
        logits(model)  # This leaves the root's parameters gathered.
        model.state_dict()
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(0.01)


def check(url, whole, mesh, *, gathers=False, **options):
    model = sharded(whole, mesh)
    with (
        mock.patch.object(logging.getLogger("weightpulse"), "warning") as warning,
        mock.patch.object(
            DTensor, "full_tensor", autospec=True, side_effect=DTensor.full_tensor
        ) as full,
        ShardedPublisher(url, dtype="bfloat16", **options) as publisher,
    ):
        alone = wp.Publisher(f"memory://{url}", dtype="bfloat16", **options)
        for step in range(2):
            train(whole, model)
            assert publisher.publish(model, step).digest == alone.publish(whole, step).digest
    assert warning.call_count == gathers
    assert "peft" in options or full.called == gathers


def one_rank(url):
    own = [dist.new_group([rank]) for rank in range(dist.get_world_size())][dist.get_rank()]
    mesh = dist.DeviceMesh.from_group(own, "cpu")
    whole = build("moe")
    trainer, worker = sharded(whole, mesh), sharded(build("moe"), mesh)
    publisher, subscriber = wp.Publisher(url), wp.Subscriber(url, worker)
    for step in range(2):
        train(whole, trainer)
        assert publisher.publish(trainer, step).digest == wp.digest(whole)
        update = subscriber.fetch()
        logits(worker)
        update.commit()
        assert torch.equal(logits(worker).view(torch.int16), logits(whole).view(torch.int16))
    flat = FullyShardedDataParallel(copy.deepcopy(whole), own, device_id=torch.device("cpu"))
    assert publisher.publish(flat, 2).digest == wp.digest(whole)
    with pytest.raises(wp.InvalidArgument, match="fully_shard"):
        wp.Subscriber(url, flat)


def broadcast():
    trainer, worker = build("moe"), build("moe")
    parallel, broadcaster = torch.nn.parallel.DistributedDataParallel(trainer), Broadcaster()
    for given in (worker, worker.state_dict()):
        nudge(trainer)
        sent = broadcaster.broadcast(given if dist.get_rank() else parallel)
        assert sent.digest == wp.digest(trainer)
        assert dist.get_rank() == 0 or held(worker) == held(trainer)


def run(folder):
    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    check(folder / "experts", build("moe", torch.float32), mesh)
    halves = rearranged(loading.Concatenate(0), sources=["top.weight", "bottom.weight"])
    check(folder / "halves", halves, mesh)
    check(folder / "transposed", rearranged(loading.Transpose()), mesh, gathers=True)
    for form in ("merged", "adapter"):
        config = peft.LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False)
        model = peft.get_peft_model(build("tied", torch.float32), config)
        check(folder / form, model, mesh, peft=form)
    with pytest.raises(wp.InvalidArgument, match="ShardedPublisher on every rank"):
        wp.Publisher("memory://alone").publish(sharded(build("dense"), mesh), 0)
    broadcast()
    one_rank(folder / f"rank-{dist.get_rank()}")
