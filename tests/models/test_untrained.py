"""Tensors of a release that the trainer never loads stay in a folder, and reach new folders."""

import json
import shutil

import pytest
import safetensors.torch
import torch

import weightpulse as wp
from support.models import build, load, logits, nudge, stored
from support.recipes import config_in, fp8
from support.weights import bits
from weightpulse.torch import PlacedSubscriber

DRAFT = {
    "mtp.fc.weight": torch.randn(32, 64).bfloat16(),
    "model.layers.2.enorm.weight": torch.rand(32),
}


def release_of(family, folder, extra=DRAFT):
    model = build(family)
    model.config.num_nextn_predict_layers = 1
    model.save_pretrained(folder, max_shard_size="20KB")
    safetensors.torch.save_file(extra, folder / "more.safetensors")
    path = folder / "model.safetensors.index.json"
    index = json.loads(path.read_text())
    index["weight_map"] |= dict.fromkeys(extra, "more.safetensors")
    path.write_text(json.dumps(index))
    return model


def extras_in(folder, url):
    published = {each.name for each in wp.inspect(url).tensors}
    return {name: each for name, each in stored(folder).items() if name not in published}


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("names_release", [False, True])
@pytest.mark.parametrize("family", ["tied", "moe"])
def test_a_copy_of_the_release_keeps_them(family, names_release, in_place, tmp_path):
    model, url = release_of(family, base := tmp_path / "base"), tmp_path / "run"
    worker = shutil.copytree(base, tmp_path / "worker")
    publisher = wp.Publisher(url, files=base if names_release else None)
    for step in range(3):
        done = publisher.publish(nudge(model) if step else model, step)
        assert not wp.sync(url, worker, in_place=in_place).from_anchor
        assert extras_in(worker, url) == bits(DRAFT)
    assert done.digest == wp.digest(model)
    assert torch.equal(logits(type(model).from_pretrained(worker)), logits(model))
    assert not (worker / "replaced-model/more.safetensors").exists()


@pytest.mark.parametrize("is_the_release", [True, False])
def test_a_server_may_keep_them_only_if_they_are_the_releases(is_the_release, tmp_path):
    class Server(torch.nn.Module):
        def __init__(self, tensors):
            super().__init__()
            self.places = {name: number for number, name in enumerate(tensors)}
            self.held = torch.nn.ParameterList(each.clone() for each in tensors.values())

        def load_weights(self, weights):
            for name, tensor in weights:
                self.held[self.places[name]].copy_(tensor)

    model, url = release_of("dense", base := tmp_path / "base"), tmp_path / "run"
    wp.Publisher(url, files=base, background=False).publish(nudge(model), 0)
    if not is_the_release:
        safetensors.torch.save_file({n: t + 1 for n, t in DRAFT.items()}, base / "more.safetensors")
    files = map(safetensors.torch.load_file, base.glob("*.safetensors"))
    server = Server({name: each for file in files for name, each in file.items()})
    subscriber = PlacedSubscriber(url, server, started_from=base)
    if is_the_release:
        subscriber.fetch().commit()
        assert subscriber.prove().frozen == sorted(DRAFT)
    else:
        with pytest.raises(wp.SchemaMismatch, match="`frozen`"):
            subscriber.fetch()


def test_a_new_folder_gets_them_from_the_stream_and_has_them_repaired(tmp_path):
    model, url = release_of("dense", base := tmp_path / "base"), tmp_path / "run"
    retention = wp.Retention(versions=1, anchors=1, grace=0)
    wp.Publisher(url, files=base).publish(model, 0)
    wp.tag(url, "first")
    publisher = wp.Publisher(url, retention=retention)
    for step in (1, 2):
        publisher.publish(nudge(model), step, anchor=step == 2)
    wp.prune(url)
    wp.verify(url)
    for version in ({"tag": "first"}, {}):
        wp.sync(url, worker := tmp_path / f"worker-{len(version)}", **version)
        assert extras_in(worker, url) == bits(DRAFT)
    tensors = safetensors.torch.load_file(path := worker / "model.safetensors")
    safetensors.torch.save_file(
        tensors | {"mtp.fc.weight": -DRAFT["mtp.fc.weight"]}, path.with_name("x")
    )
    path.with_name("x").replace(path)
    wp.sync(url, worker)
    assert extras_in(worker, url) == bits(DRAFT)
    wp.Subscriber(url, build("dense")).sync()


def test_a_quantised_config_lists_them_as_left(tmp_path):
    model, url = release_of("dense", base := tmp_path / "base"), tmp_path / "run"
    wp.Publisher(url, files=base, quantize=fp8((8, 8))).publish(model, 0)
    wp.sync(url, rollout := tmp_path / "rollout")
    assert extras_in(rollout, url) == bits(DRAFT)
    assert "mtp.fc" in config_in(rollout)["quantization_config"]["modules_to_not_convert"]
    wp.Publisher(url := tmp_path / "next", quantize=rollout).publish(nudge(model), 0)
    wp.sync(url, tmp_path / "worker")
    assert extras_in(tmp_path / "worker", url) == bits(DRAFT)


def test_a_stream_of_some_tensors_leaves_the_folder_whole(tmp_path):
    model, url = build("dense"), tmp_path / "run"
    model.save_pretrained(worker := tmp_path / "worker")
    trained = {n: t for n, t in model.state_dict().items() if ".1.self_attn." in n}
    publisher = wp.Publisher(url)
    for step in range(2):
        for tensor in trained.values():
            tensor += 0.1
        publisher.publish(trained, step)
        wp.sync(url, worker)
        assert torch.equal(logits(load("dense", worker)), logits(model))


@pytest.mark.parametrize("change", ["tied head", "fewer layers", "other names", "dropped"])
def test_nothing_stale_is_kept(change, tmp_path):
    head = {"lm_head.weight": torch.randn(64, 32).bfloat16()}
    base, url, worker = tmp_path / "base", tmp_path / "run", tmp_path / "worker"
    model = release_of("tied", base, head)
    shutil.copytree(base, worker)
    weights, files = model, base
    if change == "fewer layers":
        del model.model.layers[1]
        model.config.num_hidden_layers, model.config.num_nextn_predict_layers = 1, 0
    elif change == "other names":
        weights = model.model.state_dict()
    elif change == "dropped":
        more = model.state_dict() | {"value.weight": torch.ones(1, 32)}
        wp.Publisher(url, files=base).publish(more, 0)
        wp.sync(url, worker)
    wp.Publisher(url, files=files).publish(weights, 1, anchor=True)
    wp.sync(url, worker)
    assert extras_in(worker, url) == {}


def test_those_that_a_new_config_cannot_describe_are_set_aside(tmp_path):
    model, url = release_of("dense", worker := tmp_path / "worker"), tmp_path / "run"
    wp.Publisher(url).publish(model, 0)
    wp.sync(url, worker)
    wp.Publisher(url, quantize=fp8((8, 8))).publish(model, 1, anchor=True)
    wp.sync(url, worker)
    assert extras_in(worker, url) == {}
    assert any(bits(DRAFT).items() <= stored(each).items() for each in worker.glob("replaced-*"))
