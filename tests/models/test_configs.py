"""The config and the chat template in a synced folder describe the trainer's model."""

import json

import pytest
import torch
import transformers as tf

import weightpulse as wp
from support.models import FAMILIES, build, load, logits
from support.recipes import fp8


def deliver(weights, folder, **options):
    with wp.Publisher(folder / "stream", **options) as publisher:
        publisher.publish(weights, 0)
    wp.sync(folder / "stream", folder / "worker")
    return folder / "worker"


def amend(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_config_that_agrees_with_the_model_travels_as_it_is(family, tmp_path):
    build(family).save_pretrained(base := tmp_path / "base")
    model = load(family, base)
    model.config.use_cache = False
    worker = deliver(model, tmp_path, files=base)
    for name in ("config.json", "generation_config.json"):
        assert (worker / name).read_bytes() == (base / name).read_bytes()


@pytest.mark.parametrize("family", FAMILIES)
def test_the_model_wins_over_the_config_in_files(family, tmp_path):
    build(family).save_pretrained(base := tmp_path / "base")
    model = load(family, base).eval()
    model.resize_token_embeddings(72, mean_resizing=False)
    model.generation_config.eos_token_id = [2, 70]
    amend(base / "config.json", quantization_config=fp8(), only_in_files=1)
    worker = load(family, deliver(model, tmp_path, files=base))
    assert torch.equal(logits(worker), logits(model))
    assert (worker.generation_config.eos_token_id, worker.config.only_in_files) == ([2, 70], 1)


def test_plain_weights_cannot_take_over_a_quantised_streams_config(tmp_path):
    model = build("dense")
    rollout = deliver(model, tmp_path, quantize=fp8((8, 8)))
    for url, options in [(tmp_path / "stream", {}), (tmp_path / "new", {"files": rollout})]:
        with pytest.raises(wp.SchemaMismatch, match=r'quantization_config.*"fp8"'):
            wp.Publisher(url, **options).publish(model.state_dict(), 1, anchor=True)
    assert len(wp.verify(tmp_path / "stream").versions) == 1
    wp.Publisher(tmp_path / "stream").publish(model, 1, anchor=True)
    wp.sync(tmp_path / "stream", rollout)
    assert torch.equal(logits(load("dense", rollout)), logits(model))


def test_a_generation_config_that_transformers_will_not_save_travels(tmp_path):
    model = build("dense")
    model.generation_config.temperature = 0.6
    with pytest.raises(ValueError, match="temperature"):
        model.generation_config.save_pretrained(tmp_path / "refused")
    assert tf.GenerationConfig.from_pretrained(deliver(model, tmp_path)).temperature == 0.6


def test_a_wrapper_with_its_policys_config_is_refused(tmp_path):
    wrapper = torch.nn.ModuleDict({"policy": build("dense"), "v_head": torch.nn.Linear(32, 1)})
    wrapper.config = wrapper.policy.config
    with pytest.raises(wp.InvalidArgument, match='part "policy"'):
        deliver(wrapper, tmp_path)
    assert not (deliver(wrapper.state_dict(), tmp_path) / "config.json").exists()


@pytest.mark.parametrize("has_template", [True, False])
@pytest.mark.parametrize("old", ["chat_template.jinja", "additional_chat_templates/tools.jinja"])
def test_a_leftover_template_does_not_outrank_the_streams(old, has_template, tmp_path):
    model, saved, worker = build("dense"), tmp_path / "saved", tmp_path / "worker"
    for folder in (saved, worker):
        model.save_pretrained(folder)
    settings = {"chat_template": "new"} if has_template else {}
    (saved / "tokenizer_config.json").write_text(json.dumps(settings))
    (worker / old).parent.mkdir(exist_ok=True)
    (worker / old).write_text("old")
    deliver(model, tmp_path, files=saved)
    assert (worker / old).exists() != has_template
    assert (worker / ("replaced-model" if has_template else "") / old).read_text() == "old"
