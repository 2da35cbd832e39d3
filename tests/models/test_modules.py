"""Wrappers are seen through, moved tensors are found again, and placeholders are refused."""

import copy
import gc
import json
import weakref

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.testing._internal.two_tensor import TwoTensor

import weightpulse as wp
from support.programs import cli
from support.weights import bits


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
def test_a_state_dict_of_placeholders_is_not_published(form, tmp_path, caplog):
    partitioned(model := nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)))
    with pytest.raises(wp.InvalidArgument, match="ZeRO-3"):
        wp.Publisher(tmp_path).publish(form(model.state_dict()), 0)
    assert not (tmp_path / "head").exists()
    wp.Publisher(tmp_path).publish(form({**model.state_dict(), "small": torch.ones(2, 2)}), 0)
    assert "ZeRO-3" in caplog.text


def test_a_module_whose_state_dict_has_copies_is_not_patched(tmp_path):
    model = network()
    model.register_state_dict_post_hook(
        lambda _, state, *__: state.update({"conv.bias": state["conv.bias"].clone()})
    )
    wp.Publisher(tmp_path).publish(model, 0)
    with pytest.raises(wp.InvalidArgument, match=r'"conv\.bias" as a copy'):
        wp.Subscriber(tmp_path, model)


def quantised():
    model = nn.ModuleDict({"proj": nn.Module(), "norm": nn.LayerNorm(4)})
    model["proj"].register_buffer("weight", torch.ones(4, 4).to(torch.float8_e4m3fn))
    model["proj"].register_buffer("weight_scale_inv", torch.full((1, 1), 0.123456))
    model["norm"].register_buffer("layer_scale", torch.ones(4))
    return model


def test_a_module_keeps_its_scales_and_anything_else_warns(tmp_path, caplog):
    model, file = quantised(), tmp_path / "model.safetensors"
    wp.Publisher(tmp_path / "module", dtype="bfloat16").publish(model, 0)
    wide = [each.name for each in wp.inspect(tmp_path / "module").tensors if each.dtype == "F32"]
    assert (wide, caplog.messages) == (["proj.weight_scale_inv"], [])

    state = model.state_dict()
    safetensors.torch.save_file(state, file)
    wp.Publisher(tmp_path / "kept", dtype="bfloat16", keep="*_inv").publish(state, 0)
    wp.Publisher(tmp_path / "mapping", dtype="bfloat16").publish(state, 0)
    wp.Publisher(tmp_path / "iterator", dtype="bfloat16").publish(iter(state.items()), 0)
    wp.publish(file, tmp_path / "file", 0, dtype="bfloat16")
    wp.anchor(state, dtype="bfloat16")
    assert ['"proj.weight_scale_inv";' in each for each in caplog.messages] == [True] * 4
    assert "--keep" in cli("anchor", file, "-o", tmp_path / "anchor", "--dtype=bf16").stderr


@pytest.mark.parametrize(
    "box",
    [["a", [5], [1], 0, [1], 0], ["a", [4], [-1], 3, [1], 0], ["b", [4], [1], 0, [1], 0], [1]],
)
def test_views_cannot_lead_outside_a_tensor(box, tmp_path):
    publisher = wp.Publisher(tmp_path)
    views = {"shapes": {"a": [4]}, "tensors": {"w": [[4], [box]]}}
    publisher._native.describe({}, None, json.dumps(views))
    publisher.publish({"w": torch.ones(4)}, 0)
    with pytest.raises(wp.CorruptData, match="views"):
        wp.Subscriber(tmp_path, {"a": torch.zeros(9)[:4]})
