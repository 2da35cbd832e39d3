"""Real Megatron Core models on two or four gloo ranks, against Megatron Bridge's own export."""

import sys
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import transformers

from trainers.megatron_cpu import OnTheHost, without_a_gpu

# isort: split
from megatron.bridge import AutoBridge
from megatron.bridge.models.conversion import AutoMapping, MegatronMappingRegistry

import weightpulse as wp
import weightpulse.megatron
from engines.run import save_model
from support.weights import bits
from trainers import like_slime
from trainers.checks import LARGE, Workers, report_memory
from trainers.megatron_jobs import Job, build, load
from weightpulse.torch import ShardedPublisher

BIAS = "model.layers.*.mlp.gate.e_score_correction_bias"


def take_step(tensors, step):
    """It goes by each element's own bits, and so does the same however they are arranged."""
    for tensor in tensors:
        lanes = tensor.data.view(torch.int16)
        lanes += lanes % 100 == step


def ten_steps(folder, family, first_layout, second_layout):
    """The job is resumed after five, with another layout."""
    if dist.get_rank() == 0:
        save_model(family, folder / "model", vocab_size=300, num_hidden_layers=4)
    dist.barrier()
    saved = safetensors.torch.load_file(folder / "model/model.safetensors")
    workers = Workers(folder / "stream")
    for steps, layout in [(range(6), first_layout), (range(6, 11), second_layout)]:
        bridge, model = build(folder / "model", *layout)
        load(bridge, model, saved)
        with ShardedPublisher(folder / "stream", check_replicas=True) as publisher:
            for step in steps:
                take_step([*model.parameters(), *saved.values()], 2 * step)
                publisher.publish(weightpulse.megatron.shards(model, bridge), step)
                publisher.flush()
                workers.check(step, saved)
        if family != "moe":
            for name, tensor in bridge.export_hf_weights([model], show_progress=False):
                assert bits({name: tensor[: len(saved[name])]}) == bits({name: saved[name]})
    workers.finish()
    model.decoder.stray = torch.nn.Parameter(torch.ones(2))
    with pytest.raises(wp.InvalidArgument, match=r"no checkpoint name.*stray"):
        weightpulse.megatron.shards(model, bridge)


def real_steps(job, folder, **options):
    """Return Bridge's export of each step, which the stream must equal."""
    workers, exports = Workers(folder / "stream"), []
    with ShardedPublisher(folder / "stream", dtype="bfloat16", **options) as publisher:
        for step in range(4):
            if step:
                job.step()
            mixed = job.exported() if step else None
            with pytest.raises(wp.InvalidArgument, match="a step old"):
                weightpulse.megatron.shards(job.model, job.bridge)
            publisher.publish(weightpulse.megatron.shards([job.wrapped], job.bridge), step)
            job.gather()
            exports.append(job.exported())
            if step:
                assert bits(mixed) != bits(exports[-1]), "no gather was pending"
                assert bits(exports[-2]) != bits(exports[-1])
            workers.check(step, exports[-1], **options)
    return exports


def a_dense_model(folder):
    """Two data-parallel replicas share the ranks."""
    if dist.get_rank() == 0:
        save_model("plain_llama", folder / "model", vocab_size=256)
    dist.barrier()
    job = Job(folder / "model", dist.get_world_size() // 2, 1)
    real_steps(job, folder, start_from=folder / "model")


def experts_and_a_router_with_a_bias(folder):
    """Training changes this buffer, and Megatron keeps it in float32."""
    name = BIAS.replace("*", "0")
    if dist.get_rank() == 0:
        model = save_model("moe", folder / "model", vocab_size=256, num_hidden_layers=1)
        saved = safetensors.torch.load_file(model / "model.safetensors")
        saved[name] = torch.full([4], 10.0)
        safetensors.torch.save_file(saved, model / "model.safetensors")
    dist.barrier()
    settings = {
        "moe_router_enable_expert_bias": True,
        "moe_router_score_function": "sigmoid",
        "moe_token_dispatcher_type": "allgather",
    }
    bridge, model = build(folder / "model", 1, 1, 2, **settings)
    with pytest.raises(wp.InvalidArgument, match=r"no checkpoint name.*expert_bias"):
        weightpulse.megatron.shards(model, bridge)

    # Bridge's families that have this bias name only Transformer Engine's experts.
    kind = type(AutoBridge.from_hf_pretrained(folder / "model")._model_bridge)
    bias = AutoMapping("decoder.layers.*.mlp.router.expert_bias", BIAS)
    registry = MegatronMappingRegistry(*kind().mapping_registry().mappings, bias)
    with mock.patch.object(kind, "mapping_registry", return_value=registry):
        first, *_, last = real_steps(Job(folder / "model", 1, 1, 2, **settings), folder)
    before, after = bits(first), bits(last)
    trained = [each for each in before if ".experts." in each and before[each] != after[each]]
    assert len(trained) == 4 * 3
    assert last[name].dtype == torch.float32
    assert not torch.equal(last[name], last[name].bfloat16().float())


def measure_memory(folder):
    if dist.get_rank() == 0:
        save_model("plain_llama", folder / "model", **LARGE | {"num_hidden_layers": 64})
    dist.barrier()
    bridge, model = build(folder / "model", 2, 2)
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.02, generator=torch.manual_seed(0))

    def publish():
        with ShardedPublisher(folder / "stream", threads=1) as publisher:
            for step in range(3):
                take_step(model.parameters(), 2 * step)
                publisher.publish(weightpulse.megatron.shards(model, bridge), step)

    print(report_memory("Megatron", sum(p.nbytes for p in model.parameters()), publish))


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    dist.init_process_group("gloo")
    folder = Path(sys.argv[1])
    has_two_ranks = dist.get_world_size() == 2
    server = like_slime.start_server(folder / "slime") if has_two_ranks else None
    with without_a_gpu():
        with OnTheHost():
            a_dense_model(folder / "trained")
            experts_and_a_router_with_a_bias(folder / "biased")
            if has_two_ranks:
                like_slime.check_all(folder / "slime", server)
        if not has_two_ranks:
            ten_steps(folder / "dense", "plain_llama", (2, 2), (4, 1))
            ten_steps(folder / "moe", "moe", (2, 1, 2), (1, 2, 2))
            measure_memory(folder / "large")
    print("passed")
