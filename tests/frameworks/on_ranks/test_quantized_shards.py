"""However ranks cut through blocks, they publish what one process would."""

import itertools
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import weightpulse as wp
from support.models import build
from support.recipes import compressed, fp8, int4, nvfp4_rollout
from support.sharding import check
from weightpulse.torch import ShardedPublisher

RECIPES = [
    fp8(),
    fp8((7, 24), scale_fmt="ue8m0"),
    int4(32),
    int4(32, symmetric=False),
    int4(32, symmetric=False, num_bits=3),
    compressed("int-quantized", strategy="channel", symmetric=False),
]


def reusing_memory(weights):
    for name, tensor in weights.items():
        yield name, (lent := tensor.clone())
        (lent.to_local() if isinstance(lent, DTensor) else lent).fill_(9)


def test_blocks_that_straddle_ranks(folder, mesh):
    for number, (recipe, in_turn) in enumerate(itertools.product(RECIPES, [False, True])):
        options = {"quantize": recipe, "dtype": "bfloat16"}
        alone = wp.Publisher(f"memory://quantized-{number}", **options)
        with ShardedPublisher(folder / f"quantized-{number}", **options) as publisher:
            for step in range(2):
                whole, shards = {}, {}
                cuts = [Shard(0), Shard(1), Replicate()]
                for rows, cut in itertools.product([1, 70, 300, 768], cuts):
                    name = f"{rows}-{cut}.weight"
                    whole[name] = torch.randn(rows, 160)
                    shards[name] = distribute_tensor(whole[name], mesh, [cut], src_data_rank=None)
                # As on one stage of a pipeline.
                whole["stage.weight"] = torch.randn(8, 32)
                if dist.get_rank() == 1:
                    shards["stage.weight"] = whole["stage.weight"]
                done = publisher.publish(reusing_memory(shards) if in_turn else shards, step)
                assert done.digest == alone.publish(whole, step).digest, (recipe, in_turn)


def test_a_fault_on_one_rank(folder, mesh):
    whole = torch.randn(600, 16)
    with ShardedPublisher(folder / "quantized-faults", quantize=fp8()) as publisher:
        for row in (0, 299, 599):
            shards = distribute_tensor(
                whole.index_fill(0, torch.tensor(row), torch.nan), mesh, [Shard(0)]
            )
            with pytest.raises(wp.InvalidArgument, match="NaN"):
                publisher.publish({"up.weight": shards}, 0)
        shards = distribute_tensor(whole, mesh, [Shard(0)])
        with mock.patch.object(DTensor, "redistribute", side_effect=AssertionError):
            assert publisher.publish({"up.weight": shards}, 0).sequence == 1
    with pytest.raises(wp.InvalidArgument, match="ShardedPublisher"):
        wp.Publisher("memory://quantized", quantize=fp8()).publish({"up.weight": shards}, 0)
    with pytest.raises(wp.InvalidArgument, match="e5m2"):
        ShardedPublisher(
            folder / "unknown", quantize=fp8(fmt="e5m2" if dist.get_rank() else "e4m3")
        )


@pytest.mark.parametrize("in_turn", [False, True])
def test_fused_experts_and_global_scales(in_turn, folder, mesh):
    torch.manual_seed(0)
    model = build("dense")
    rollout = folder / "rollout"
    if dist.get_rank() == 0:
        nvfp4_rollout(model, rollout)
    dist.barrier()
    model.model.layers[0].self_attn.k_proj.weight.data[-1, 0] = 1  # No longer covered.
    shapes = {"experts.gate_up_proj": (3, 24, 32), "experts.down_proj": (3, 16, 24)}
    experts = {name: torch.randn(shape).bfloat16() for name, shape in shapes.items()}
    cases = [(model.state_dict(), rollout), (experts, fp8((8, 8))), (experts, int4(8))]
    for number, (whole, recipe) in enumerate(cases):
        name = f"spanning-{in_turn}-{number}"
        expected = wp.Publisher(f"memory://{name}", quantize=recipe).publish(whole, 0).digest
        shards = {n: distribute_tensor(t, mesh, [Shard(0)]) for n, t in whole.items()}
        with ShardedPublisher(folder / name, quantize=recipe) as publisher:
            for step in range(2):
                given = reusing_memory(shards) if in_turn else shards
                assert publisher.publish(given, step).digest == expected


def test_fp8_experts(url, mesh):
    check(url, build("moe", torch.float32), mesh, quantize=fp8((8, 8)))


def test_int4_with_a_merged_adapter(url, mesh):
    config = peft.LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(build("tied", torch.float32), config)
    check(url, model, mesh, peft="merged", quantize=int4(8, symmetric=False))
