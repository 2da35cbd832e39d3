"""The config and the chat template in a synced folder describe the trainer's model."""

import json

import pytest
import safetensors.torch
import torch
import transformers as tf

import weightpulse as wp
from support.models import FAMILIES, build, load, logits, stored
from support.recipes import config_in, fp8, tensors_in
from support.small import small_model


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


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("dense", {"vocab_size": 60}),
        ("tied", {"vocab_size": 72}),
        ("dense", {"num_hidden_layers": 1}),
        ("dense", {"num_hidden_layers": 3}),
        ("dense", {"intermediate_size": 64}),
        ("renamed moe", {"num_local_experts": 4}),
        ("dense", {"quantization_config": fp8()}),
    ],
)
def test_a_config_that_contradicts_the_tensors_is_refused_at_both_ends(family, fields, tmp_path):
    build(family).save_pretrained(base := tmp_path / "worker")
    tensors = {name: tensor + 1 for name, tensor in tensors_in(base).items()}
    amend(base / "config.json", **fields)
    before, cause = stored(base), f"does not describe.*{min(fields)}"
    with pytest.raises(wp.SchemaMismatch, match=cause):
        wp.Publisher(tmp_path / "refused", files=base, background=True).publish(tensors, 0)
    with pytest.raises(wp.SchemaMismatch, match=cause):
        wp.publish(base, tmp_path / "refused", 0)
    assert not list(tmp_path.glob("refused/objects/*"))
    with pytest.raises(wp.SchemaMismatch, match=cause):
        deliver(tensors, tmp_path)
    assert stored(base) == before


def test_quantised_tensors_need_a_config_of_their_own_format(tmp_path):
    rollout = deliver(build("dense"), tmp_path, quantize=fp8((8, 8)))
    for recipe, cause in [(None, "is missing"), (fp8(), "weight_block_size")]:
        amend(rollout / "config.json", quantization_config=recipe)
        with pytest.raises(wp.SchemaMismatch, match=cause):
            wp.publish(rollout, tmp_path / "refused", 0)


def test_the_config_names_the_dtype_on_the_wire_and_keeps_infinities(tmp_path):
    model = build("dense", torch.float32)
    model.save_pretrained(base := tmp_path / "base")
    amend(base / "config.json", limits=[0.0, float("inf")], note="Infinity")
    worker = deliver(model.state_dict(), tmp_path, files=base, dtype="float16")
    assert config_in(worker) == config_in(base) | {"dtype": "float16"}
    wp.Publisher(tmp_path / "bare").publish(model.bfloat16().state_dict(), 0)
    (worker / ".weightpulse.json").unlink()
    with pytest.raises(wp.SchemaMismatch, match="float16, but the tensors are bfloat16"):
        wp.sync(tmp_path / "bare", worker)


def test_a_trainer_of_only_the_language_model_gives_the_whole_release(tmp_path):
    release = small_model("qwen3_5")
    release.save_pretrained(base := tmp_path / "base")
    model = tf.AutoModelForCausalLM.from_pretrained(base)
    worker = deliver(model, tmp_path, files=base)
    assert (config_in(worker), stored(worker)) == (config_in(base), stored(base))


def test_experts_keep_the_orientation_of_their_release(tmp_path):
    model = small_model("qwen3_vl_moe")
    model.save_pretrained(base := tmp_path / "base")
    turned = {
        n: (t.mT if ".experts." in n else t).contiguous().clone()
        for n, t in tensors_in(base).items()
    }
    safetensors.torch.save_file(turned, base / "model.safetensors", {"format": "pt"})
    assert stored(deliver(model, tmp_path, files=base)) == stored(base)
    assert not wp.Publisher(tmp_path / "stream").publish(model, 1).changed


def test_a_tensor_that_must_stay_float32_is_not_published_rounded(tmp_path):
    model = build("float32 router", torch.float32)
    model.save_pretrained(tmp_path / "saved")
    wp.publish(tmp_path / "saved", tmp_path / "run", 0, dtype="bfloat16")
    publisher = wp.Publisher(tmp_path / "run", dtype="bfloat16")
    with pytest.raises(wp.SchemaMismatch, match=r"correction_bias.*anchor=True"):
        publisher.publish(model, 1)
    publisher.publish(model, 1, anchor=True)
    assert "F32" in {each.dtype for each in wp.inspect(tmp_path / "run").tensors}


def test_a_module_with_a_loader_of_its_own_is_no_plain_worker(tmp_path):
    model = build("dense")
    model.load_weights = lambda weights: None
    with pytest.raises(wp.InvalidArgument, match="PlacedSubscriber"):
        wp.Subscriber(tmp_path, model)
