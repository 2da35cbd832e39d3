"""Wrappers are seen through, moved tensors are found again, and placeholders are refused."""

import copy
import gc
import json
import uuid
import weakref

import pytest
import safetensors.torch
import torch
import transformers
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.testing._internal.two_tensor import TwoTensor

import weightpulse as wp
from support.programs import cli
from support.weights import bits
from weightpulse._publish.plan import Description, Gathered


class Noted(nn.Linear):
    def get_extra_state(self):
        return {"note": 1}

    def set_extra_state(self, state):
        pass


def network():
    layers = {"module": nn.Linear(8, 8), "noted": Noted(8, 8), "conv": nn.Conv2d(4, 4, 3)}
    return nn.ModuleDict(layers).bfloat16()


def held(model):
    return bits(dict(model.named_parameters()))


def inside(wrap):
    def wrapped(model):
        model = copy.copy(model)
        model._modules = {name: wrap(child) for name, child in model._modules.items()}
        return model

    return wrapped


WRAPPERS = {
    "compiled": lambda model: torch.compile(model, backend="eager"),
    "checkpointed": checkpoint_wrapper,
    "parallel": nn.DataParallel,
    "nested": lambda model: nn.DataParallel(
        inside(
            lambda child: checkpoint_wrapper(nn.DataParallel(torch.compile(child, backend="eager")))
        )(model)
    ),
    "channels last": lambda model: model.to(memory_format=torch.channels_last),
}


@pytest.mark.slow
@pytest.mark.parametrize("how", WRAPPERS)
def test_wrappers_do_not_show(how, tmp_path):
    trainer, worker = network(), network()
    published = wp.Publisher(tmp_path).publish(WRAPPERS[how](trainer), 0)
    assert published.digest == wp.digest(dict(trainer.named_parameters()))
    wp.Subscriber(tmp_path, WRAPPERS[how](worker)).sync()
    assert held(worker) == held(trainer)


MOVES = {
    "assigned": lambda model: model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True),
    "cast and back": lambda model: model.float().bfloat16(),
    "new layer": lambda model: model.update({"module": copy.deepcopy(model["module"])}),
    "strided": lambda model: model.to(memory_format=torch.channels_last),
}


@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
def test_tensors_that_move_are_found_again_at_both_ends(move, tmp_path):
    trainer, worker = network(), network()
    publisher, subscriber = wp.Publisher(tmp_path), wp.Subscriber(tmp_path, worker)
    publisher.publish(trainer, 0)
    subscriber.sync()
    move(trainer)
    for step in (1, 2):
        for parameter in trainer.parameters():
            parameter.data[0] += 1
        publisher.publish(trainer, step)
        if step == 1:
            stale = subscriber.fetch()
            move(worker)
            with pytest.raises(wp.InvalidArgument, match="fetch again"):
                stale.commit()
        update = subscriber.fetch()
        update.commit()
        assert (update.info.from_anchor, update.info.repaired) == (False, False)
        assert held(worker) == held(trainer)
    with pytest.raises(wp.InvalidArgument, match="fetch again"):
        stale.commit()


def test_a_publisher_keeps_no_tensor_alive_and_a_subscriber_is_no_cycle(tmp_path):
    model, publisher = network(), wp.Publisher(tmp_path)
    publisher.publish(model, 0)
    model.subscriber = wp.Subscriber(tmp_path, model)
    gone = weakref.ref(model)
    del model
    gc.collect()
    assert gone() is None


def lazy(model):
    model["module"] = nn.LazyLinear(8)


def partitioned(model):
    for number, parameter in enumerate(model.parameters()):
        parameter.ds_id, parameter.data = number, torch.empty(0)


def offloaded(model):
    import accelerate

    accelerate.cpu_offload(model["module"], execution_device="cpu")


def subclassed(model):
    model["module"].weight = nn.Parameter(TwoTensor(torch.ones(8, 8), torch.ones(8, 8)))


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda model: model.to("meta"), "meta device"),
        (lazy, "not initialised"),
        (partitioned, "ZeRO-3"),
        (offloaded, "offloaded by accelerate"),
        (subclassed, "TwoTensor"),
        (lambda model: model["module"].weight.untyped_storage().resize_(0), "freed"),
    ],
)
def test_a_placeholder_is_refused_by_its_name(spoil, words, tmp_path):
    spoil(model := network())
    for attach in (
        lambda: wp.Publisher(tmp_path).publish(model, 0),
        lambda: wp.Subscriber(tmp_path, model),
    ):
        with pytest.raises(wp.InvalidArgument, match=f'"module.weight".*{words}'):
            attach()


@pytest.mark.parametrize("form", [dict, lambda state: iter(state.items())])
def test_a_state_dict_of_placeholders_is_not_published(form, tmp_path):
    partitioned(model := nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)))
    for unpartitioned in ({}, {"small": torch.ones(2, 2)}):
        with pytest.raises(wp.InvalidArgument, match="ZeRO-3"):
            wp.Publisher(tmp_path).publish(form(model.state_dict() | unpartitioned), 0)
    assert not (tmp_path / "head").exists()


def test_a_module_whose_state_dict_has_copies_is_not_patched(tmp_path):
    model = network()
    model.register_state_dict_post_hook(
        lambda _, state, *__: state.update({"conv.bias": state["conv.bias"].clone()})
    )
    wp.Publisher(tmp_path).publish(model, 0)
    with pytest.raises(wp.InvalidArgument, match=r'"conv\.bias" as a copy'):
        wp.Subscriber(tmp_path, model)


def quantised(scale):
    model = nn.ModuleDict({"proj": nn.Module(), "norm": nn.LayerNorm(4)})
    model["proj"].register_buffer("weight", torch.ones(4, 4).to(torch.float8_e4m3fn))
    model["proj"].register_buffer(scale, torch.full((1, 1), 0.123456))
    model["norm"].register_buffer("layer_scale", torch.ones(4))
    return model


@pytest.mark.parametrize("scale", ["weight_scale_inv", "scale"])
def test_dtype_never_rounds_a_scale(scale, tmp_path):
    model, file = quantised(scale), tmp_path / "model.safetensors"
    state, name = model.state_dict(), f"proj.{scale}"
    safetensors.torch.save_file(state, file)
    expected = wp.digest({n: t.bfloat16() if "norm" in n else t for n, t in state.items()})

    def published(weights, **options):
        with wp.Publisher(f"memory://{uuid.uuid4()}", dtype="bfloat16", **options) as publisher:
            return publisher.publish(weights, 0).digest

    assert published(model) == published(state) == expected
    assert wp.publish(file, tmp_path / "file", 0, dtype="bfloat16").digest == expected
    assert (
        wp.digest(state, dtype="bfloat16") == wp.anchor(state, dtype="bfloat16").target == expected
    )
    assert expected in cli("digest", file, "--dtype=bf16").stdout
    assert published(iter(state.items()), keep=name) == expected
    if scale != "scale":
        assert published(iter(state.items())) == expected
        return
    # Only the quantised tensor beside it tells it from a norm's weight.
    with pytest.raises(wp.InvalidArgument, match=f'would round "{name}"'):
        published(iter(state.items()))


@pytest.mark.parametrize("is_shown", [True, False])
def test_gathered_tensors_stay_as_wide_as_their_model_keeps_them(is_shown, tmp_path):
    config = transformers.DeepseekV3Config(
        vocab_size=32, hidden_size=16, intermediate_size=16, moe_intermediate_size=8,
        num_hidden_layers=1, first_k_dense_replace=0, n_routed_experts=8, n_group=1, topk_group=1,
        num_attention_heads=2, num_key_value_heads=2, q_lora_rank=8, kv_lora_rank=8,
    )  # fmt: skip
    model = transformers.AutoModelForCausalLM.from_config(config)
    for folder, state in [("all", model.state_dict()), ("few", dict(model.named_parameters()))]:
        with wp.Publisher(tmp_path / folder, dtype="bfloat16") as publisher:
            for step in range(2):
                pairs = ((f"wrapped.{name}", tensor) for name, tensor in state.items())
                publisher.publish(Gathered(pairs, model if is_shown else None), step)
        wide = {each.name for each in wp.inspect(tmp_path / folder).tensors if each.dtype == "F32"}
        assert wide == {f"wrapped.{n}" for n in state if ".mlp.gate." in n or not is_shown}
        assert wide


@pytest.mark.parametrize(
    "box",
    [["a", [5], [1], 0, [1], 0], ["a", [4], [-1], 3, [1], 0], ["b", [4], [1], 0, [1], 0], [1]],
)
def test_views_cannot_lead_outside_a_tensor(box, tmp_path):
    publisher = wp.Publisher(tmp_path)
    views = {"shapes": {"a": [4]}, "tensors": {"w": [[4], [box]]}}
    publisher._native.describe(Description({}, [], json.dumps(views), [], {}))
    publisher.publish({"w": torch.ones(4)}, 0)
    with pytest.raises(wp.CorruptData, match="views"):
        wp.Subscriber(tmp_path, {"a": torch.zeros(9)[:4]})
