"""Modules under FSDP and DDP give the checkpoint that one process would save."""

import copy

import peft
import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel
from transformers import core_model_loading as loading

import weightpulse as wp
from support.models import build, held, logits, nudge, rearranged
from support.sharding import check, sharded, train
from weightpulse.torch import Broadcaster


def test_a_group_of_one_rank(folder):
    url = folder / f"rank-{dist.get_rank()}"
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


def test_a_module_is_broadcast():
    trainer, worker = build("moe"), build("moe")
    parallel, broadcaster = torch.nn.parallel.DistributedDataParallel(trainer), Broadcaster()
    for given in (worker, worker.state_dict()):
        nudge(trainer)
        sent = broadcaster.broadcast(given if dist.get_rank() else parallel)
        assert sent.digest == wp.digest(trainer)
        assert dist.get_rank() == 0 or held(worker) == held(trainer)


def test_fused_experts(url, mesh):
    check(url, build("moe", torch.float32), mesh)


def test_a_tensor_that_is_saved_in_halves(url, mesh):
    check(url, rearranged(loading.Concatenate(0), sources=["top.weight", "bottom.weight"]), mesh)


def test_a_tensor_that_is_saved_transposed_is_gathered(url, mesh):
    check(url, rearranged(loading.Transpose()), mesh, gathers=True)


@pytest.mark.parametrize("form", ["merged", "adapter"])
def test_lora(url, mesh, form):
    config = peft.LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False)
    check(url, peft.get_peft_model(build("tied", torch.float32), config), mesh, peft=form)


def test_a_lone_publisher_refuses_a_sharded_model(mesh):
    with pytest.raises(wp.InvalidArgument, match="ShardedPublisher on every rank"):
        wp.Publisher("memory://alone").publish(sharded(build("dense"), mesh), 0)
