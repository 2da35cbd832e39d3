"""What verl's real FSDP engine publishes where one of its exports would lose something."""

import re
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers

import weightpulse as wp
from engines.run import FAMILIES
from trainers.verl_job import BATCH, configure, manager_of, save_with_tokenizer, train

LORA = "{model: {lora_rank: 4}, actor: {optim: {lr: 1.0e-3}}}"
MERGED = "model: {lora: {merge: true}}"
FP16 = "rollout: {dtype: float16}"
EXPERTS = {"first_k_dense_replace": 1, "n_routed_experts": 8, "num_experts_per_tok": 2}
EXPERTS |= {"moe_intermediate_size": 32, "n_group": 1, "topk_group": 1}


def publish(actor, config, change):
    """Start a job, and change its weights. Only the replica's settings are real."""
    actor.start(config)
    change()
    replica = mock.AsyncMock(config=config.rollout, servers=[], nnodes=1)
    manager_of(config, actor, [replica]).update_weights(1)


def check(actor, config, change, dtype, wide="^$"):
    publish(actor, config, change)
    masters = actor.masters()[0]
    expected = {n: t if re.search(wide, n) else t.to(dtype) for n, t in masters.items()}
    rounded = {n: t.bfloat16().to(t.dtype) for n, t in expected.items()}
    url = config.rollout.checkpoint_engine.engine_kwargs.weightpulse.url
    assert wp.verify(url).versions[-1].digest == wp.digest(expected), url
    return wp.digest(expected) != wp.digest(rounded)


def declare_wide_norms(module):
    """As a model's class would."""
    model = next(m for m in module.modules() if isinstance(m, transformers.PreTrainedModel))
    model._keep_in_fp32_modules_strict = ["norm"]


def disturb(module):
    for parameter in module.parameters():
        parameter.detach().to_local().mul_(1.001)


def check_fsdp(actor, model, folder):
    def step():
        actor.with_module(disturb)
        responses = torch.randint(512, (BATCH, 4)).tolist()
        train(actor, [5, 6], responses, [[-6.2] * 4] * BATCH)

    def declare_and_step():
        actor.with_module(declare_wide_norms)
        step()

    with pytest.raises(wp.InvalidArgument, match=r"lora\.merge=True"):
        publish(actor, configure(model, folder / "unmerged", LORA), step)
    assert not check(actor, configure(model, folder / "lora", LORA, MERGED), step, torch.bfloat16)
    # In each of these, a pass through BF16 would lose bits.
    for name, adapter in {"full": (), "merged": (LORA, MERGED)}.items():
        config = configure(model, folder / f"{name}-fp16", *adapter, FP16)
        assert check(actor, config, step, torch.float16)
        config = configure(model, folder / f"{name}-declared", *adapter)
        assert check(actor, config, declare_and_step, torch.bfloat16, "norm")
    config = configure(model, folder / "kept", keep=["*norm*"])
    assert check(actor, config, step, torch.bfloat16, "norm")


def set_router_biases(module):
    for name, buffer in module.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.copy_(10 + torch.arange(len(buffer)) / 128)


def check_a_routers_bias(actor, folder):
    model = save_with_tokenizer("mla", folder / "deepseek", **EXPERTS)
    publish(actor, configure(model, folder / "bias"), lambda: actor.with_module(set_router_biases))
    held = dict(wp.EngineSubscriber(folder / "bias", host_copy=folder / "copy").fetch().tensors())
    bias = held.pop("model.layers.1.mlp.gate.e_score_correction_bias")
    assert bias.tolist() == [10 + number / 128 for number in range(8)]
    assert {each.dtype for each in held.values()} == {torch.bfloat16}


def check_engines_with_lists_of_modules(folder):
    """Stand-ins for TorchTitan's engine, whose masters are float32, and for Megatron's."""
    from weightpulse.verl._export import Export

    config = FAMILIES["mla"](**EXPERTS, architectures=["DeepseekV3ForCausalLM"])
    bias, other = "model.layers.1.mlp.gate.e_score_correction_bias", "model.norm.weight"
    tensors = {bias: torch.rand(8), other: torch.rand(128)}
    for dtype in (torch.float32, torch.bfloat16):
        engine = SimpleNamespace(
            module=[torch.nn.Linear(2, 2, dtype=dtype)],
            model_config=SimpleNamespace(hf_config=config, trust_remote_code=False),
            get_per_tensor_param=lambda: (iter(tensors.items()), None),
        )
        export = Export(engine, wp._core.Cast(dtype="bfloat16"), is_master=True)
        with wp.Publisher(folder / str(dtype), dtype="bfloat16") as publisher:
            digest = publisher.publish(export.weights(), 0).digest
        rounded = {other: tensors[other].bfloat16()} if dtype == torch.float32 else {}
        assert digest == wp.digest(tensors | rounded)
