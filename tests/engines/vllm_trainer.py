"""Two ranks update a server through vLLM's own weight-transfer API."""

import sys

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from vllm.distributed.weight_transfer.base import ModuleSource
from vllm.distributed.weight_transfer.clients import HTTPVLLMWeightSyncClient
from vllm.distributed.weight_transfer.factory import WeightTransferTrainerFactory

import weightpulse as wp
import weightpulse.vllm


def start(address, model, url, **options):
    info = weightpulse.vllm.TrainerInitInfo(url, rank=dist.get_rank(), **options)
    client = HTTPVLLMWeightSyncClient(address)
    return WeightTransferTrainerFactory.trainer_init(
        info, client=client, source=ModuleSource(model)
    )


def load(folder):
    """The down projections are cut by columns, and the rest by rows."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    columns = {id(p) for name, p in model.named_parameters() if "down_proj" in name}
    return fully_shard(
        model,
        mesh=init_device_mesh("cpu", (dist.get_world_size(),)),
        shard_placement_fn=lambda parameter: Shard(int(id(parameter) in columns)),
    )


def send(engine, model, address, url):
    engine.send_weights()
    gathered = {name: p.full_tensor() for name, p in model.named_parameters()}
    assert engine.published.digest == wp.digest(gathered)
    if dist.get_rank() == 0:
        # The server hashes its own memory, and finds that it has nothing to do.
        done = weightpulse.vllm.Client(address, url).update(engine.published.sequence)
        assert (sorted(done.proof.proved), done.info.bytes) == (sorted(gathered), 0)
        assert not done.info.repaired


def main(address, folder, url):
    dist.init_process_group("gloo")
    model = load(folder)
    engine = start(address, model, url)
    for step in range(10):
        for parameter in model.parameters():
            parameter.to_local().detach().view(-1)[step::50] *= 1.25
        send(engine, model, address, url)
    assert engine._publisher.wait_for(10, workers=1, timeout=60)
    engine.shutdown()

    model = load(folder)
    engine = start(address, model, url)
    send(engine, model, address, url)
    assert (engine.published.step, engine.published.is_anchor) == (10, False)
    engine.shutdown()

    torch.manual_seed(0)  # The ranks' replicas must be equal.
    engine = start(address, torch.nn.Linear(2, 2), f"{url}-unfit")
    with pytest.raises(wp.SchemaMismatch, match="bias"):
        engine.send_weights()
    engine.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
