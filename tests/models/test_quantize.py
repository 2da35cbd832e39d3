"""A stream with a recipe holds the checkpoint that the format's own tools would make."""

import json
import math
import re
from types import SimpleNamespace

import ml_dtypes
import peft
import pytest
import safetensors.torch
import torch
import transformers as tf
from transformers.integrations.finegrained_fp8 import Fp8Quantize

import weightpulse as wp
from support.models import CAUSAL, SIZES, build, held, load, logits, nudge, stored
from support.recipes import (
    COMPRESSED,
    MX,
    compressed,
    compressed_by_the_library,
    config_in,
    digest_of,
    fp8,
    int4,
    plain_fp8,
    spread,
    synced,
    tensors_in,
)
from support.weights import bits
from weightpulse.torch import OptimizerProfiler, ShardedPublisher

pytestmark = pytest.mark.filterwarnings("ignore:You passed `quantization_config`")

SMALL = fp8((8, 8))
UP = "model.layers.0.mlp.up_proj.weight"


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def wide(dtype=torch.bfloat16, **more):
    config = tf.LlamaConfig(**SIZES | {"hidden_size": 64, "intermediate_size": 96} | more)
    return CAUSAL.from_config(config, dtype=dtype).eval()


def up_to_a_power_of_two(scales):
    return scales.clone().apply_(lambda scale: 2.0 ** math.ceil(math.log2(scale)))


@pytest.mark.parametrize("shape", [(256, 384), (300, 200), (1, 129), (127, 5)])
def test_block_fp8_is_as_defined(shape, tmp_path):
    matrix = (0.02 * torch.randn(shape)).bfloat16()
    matrix[0, :2] = torch.tensor([-0.0, 448 / 1024])
    folder = synced({"up.weight": matrix}, tmp_path, fp8())
    codes, scales = plain_fp8(matrix, (128, 128))
    assert stored(folder) == bits({"up.weight": codes, "up.weight_scale_inv": scales})


def test_power_of_two_fp8_has_the_values_of_transformers(tmp_path):
    # Far below a block's largest weight, a scale that is half as large rounds more finely.
    matrix = ((0.01 + torch.rand(256, 384)) * torch.randn(256, 384).sign()).bfloat16()
    matrix[:128, :128] *= 0.88
    config = tf.FineGrainedFP8Config(scale_fmt="ue8m0")
    theirs = Fp8Quantize(SimpleNamespace(quantization_config=config)).convert({"up.weight": matrix})
    ours = tensors_in(synced({"up.weight": matrix}, tmp_path, config))
    values = [
        each["up.weight"].float()
        * spread(each["up.weight_scale_inv"].float(), (128, 128), (256, 384))
        for each in (ours, theirs)
    ]
    assert torch.equal(*values)


@pytest.mark.parametrize("recipe", [fp8((2, 32)), fp8((2, 32), scale_fmt="ue8m0"), int4(32)])
def test_blocks_of_zeros_and_of_the_smallest_values_have_usable_scales(recipe, tmp_path):
    matrix = torch.zeros(6, 32, dtype=torch.bfloat16)
    matrix[2:4], matrix[4:] = 1e-40, 3e38
    made = tensors_in(synced({"up.weight": matrix}, tmp_path, recipe))
    (scales,) = (tensor for name, tensor in made.items() if "scale" in name)
    assert all(tensor.float().isfinite().all() for tensor in made.values())
    assert (scales > 0).all()


@pytest.mark.parametrize("name", COMPRESSED)
def test_every_step_is_what_compressed_tensors_makes(name, tmp_path):
    model, recipe = wide(), COMPRESSED[name]
    publisher = wp.Publisher(tmp_path / "stream", quantize=recipe)
    for step in range(2):
        assert publisher.publish(nudge(model), step).is_anchor == (step == 0)
        wp.sync(tmp_path / "stream", tmp_path / "synced")
        theirs = compressed_by_the_library(model, recipe)
        assert stored(tmp_path / "synced") == held(theirs)
    assert config_in(tmp_path / "synced")["quantization_config"] == recipe
    # Unless it dequantises as it loads, transformers expects zero points that are not packed.
    how = tf.CompressedTensorsConfig(dequantize="asymmetric" in name)
    loaded = load("dense", tmp_path / "synced", quantization_config=how)
    assert bits({"": logits(loaded)}) == bits({"": logits(theirs)})


@pytest.mark.parametrize(
    "family", ["dense", "tied", "moe", "renamed moe", "float32 router", "vision"]
)
def test_transformers_loads_the_fp8_folder(family, tmp_path):
    model = build(family, torch.float32)
    folder = synced(model, tmp_path, SMALL, dtype="bfloat16")
    plain = tensors_in(synced(model, tmp_path / "plain", None, dtype="bfloat16"))
    linear = [n for n, t in plain.items() if t.dim() == 2 and "embed" not in n and "head" not in n]
    expected, rounded = dict(plain), dict(plain)
    for name in (name for name in linear if not re.search("gate.weight|vision|projector", name)):
        codes, scales = plain_fp8(plain[name], (8, 8))
        expected |= {name: codes, f"{name}_scale_inv": scales}
        rounded[name] = (codes.float() * spread(scales, (8, 8), codes.shape)).bfloat16()
    assert stored(folder) == bits(expected)
    safetensors.torch.save_file(rounded, tmp_path / "plain/synced/model.safetensors")
    assert held(load(family, folder)) == held(load(family, tmp_path / "plain/synced"))


def test_transformers_loads_int4_experts(tmp_path):
    model = build("moe")
    folder = synced(model, tmp_path, int4(8))
    assert "model.layers.1.mlp.experts.4.down_proj.weight_packed" in stored(folder)
    assert "model.layers.1.mlp.gate" in config_in(folder)["quantization_config"]["ignore"]
    loaded = load("moe", folder, quantization_config=tf.CompressedTensorsConfig(dequantize=True))
    for name, tensor in model.state_dict().items():
        # Rounding to 15 steps moves a weight by at most half of one.
        assert (loaded.state_dict()[name] - tensor).abs().max() <= tensor.abs().max() / 14


def test_layers_that_are_left_are_named_whole_in_the_config(tmp_path):
    recipe = SMALL | {"modules_to_not_convert": ["o_proj", "model.layers.0", r".*\.gate"]}
    folder = synced(build("moe"), tmp_path, recipe)
    layers = {
        n.removesuffix(".weight"): d for n, (d, shape, _) in stored(folder).items() if shape[1:]
    }
    left = {name for name, dtype in layers.items() if dtype == torch.bfloat16}
    assert left == {
        name
        for name in layers
        if name.endswith(("o_proj", "gate", "embed_tokens")) or ".layers.0." in name
        if "scale" not in name
    }
    listed = config_in(folder)["quantization_config"]["modules_to_not_convert"]
    assert left - set(listed) == {"model.embed_tokens"}
    assert "lm_head" in listed


def test_layers_that_a_model_keeps_precise_are_left_and_named(tmp_path):
    model = build("dense")
    model._keep_in_fp32_modules = ["o_proj"]
    folder = synced(model, tmp_path, SMALL)
    names = [f"model.layers.{layer}.self_attn.o_proj" for layer in (0, 1)]
    assert config_in(folder)["quantization_config"]["modules_to_not_convert"] == ["lm_head", *names]
    assert [name for name in stored(folder) if "o_proj" in name] == [f"{n}.weight" for n in names]


def test_presets_and_mixed_groups_become_a_config_that_loads(tmp_path):
    groups = {"FP8_DYNAMIC": ["re:.*self_attn.*proj"], "W4A16": ["Linear"]}
    model = wide(hidden_size=128, intermediate_size=128, num_hidden_layers=1)
    recipe = {"quant_method": "compressed-tensors", "config_groups": groups}
    theirs = compressed_by_the_library(model, recipe | {"ignore": ["lm_head"]})
    expected = held(theirs)
    for number, given in enumerate([recipe, tf.CompressedTensorsConfig(groups)]):
        folder = synced(model, tmp_path / str(number), given)
        assert stored(folder) == expected
        assert bits({"": logits(load("dense", folder))}) == bits({"": logits(theirs)})


@pytest.mark.parametrize("recipe", [SMALL, int4(32)])
def test_every_way_to_give_the_weights_agrees(recipe, tmp_path):
    master = wide(torch.float32)
    state = {name: tensor.bfloat16() for name, tensor in master.state_dict().items()}
    arrays = {n: t.float().numpy().astype(ml_dtypes.bfloat16) for n, t in state.items()}
    before = held(master)
    digests = {
        digest_of(weights, recipe, tmp_path / str(number), dtype="bfloat16")
        for number, weights in enumerate([master, master.state_dict(), iter(state.items()), arrays])
    }
    with ShardedPublisher(tmp_path / "ranks", quantize=recipe) as publisher:
        digests.add(publisher.publish(state, 0).digest)
    assert len(digests) == 1
    assert digest_of(master, recipe, tmp_path / "unrounded") not in digests
    assert held(master) == before


def test_a_version_depends_only_on_its_weights_and_a_restart_needs_no_anchor(tmp_path):
    model = build("moe", torch.float32)
    options = {"quantize": SMALL, "dtype": "bfloat16"}
    for step in range(3):
        with wp.Publisher(tmp_path / "run", **options) as publisher:
            assert publisher.publish(nudge(model), step).is_anchor == (step == 0)
            done = publisher.publish(nudge(model), step)
    assert done.digest == wp.Publisher(tmp_path / "fresh", **options).publish(model, 0).digest
    with pytest.raises(wp.SchemaMismatch):
        wp.Subscriber(tmp_path / "run", build("moe")).fetch()


def test_an_adapter_is_merged_first(tmp_path):
    config = peft.LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(build("tied"), config)
    with pytest.raises(wp.InvalidArgument, match='peft="merged"'):
        digest_of(model.state_dict(), SMALL, tmp_path / "wrapped")
    with pytest.raises(wp.InvalidArgument, match="adapter cannot be quantised"):
        wp.Publisher(tmp_path / "adapter", quantize=SMALL, peft="adapter")
    ours = digest_of(model, SMALL, tmp_path / "ours")
    assert ours == digest_of(model.merge_and_unload(), SMALL, tmp_path / "merged")


def rollout_of(model, folder, recipe, edit=lambda tensors: None):
    """A checkpoint to serve as the recipe, in two shards."""
    rollout = synced(model, folder, recipe, dtype="bfloat16")
    tensors = {name: tensor.clone() for name, tensor in tensors_in(rollout).items()}
    edit(tensors)
    (rollout / "model.safetensors").unlink()
    shards = {name: f"model-0000{1 + i % 2}-of-00002.safetensors" for i, name in enumerate(tensors)}
    for shard in set(shards.values()):
        own = {name: tensors[name] for name in tensors if shards[name] == shard}
        safetensors.torch.save_file(own, rollout / shard)
    (rollout / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    (rollout / "tokenizer.json").write_text("{}")
    return rollout


@pytest.mark.parametrize("scale_dtype", [torch.bfloat16, torch.float8_e8m0fnu, torch.uint8])
@pytest.mark.parametrize("as_module", [True, False])
def test_a_rollout_checkpoint_decides_names_dtypes_and_files(
    scale_dtype, as_module, tmp_path, caplog
):
    model = build("tied", torch.float32)
    state = model.state_dict()
    is_float = scale_dtype == torch.bfloat16

    def edit(tensors):
        del tensors[f"{UP}_scale_inv"]
        tensors[UP] = state[UP].bfloat16()
        tensors["model.norm.weight"] = state["model.norm.weight"]
        if is_float:
            tensors["lm_head.weight"] = state["lm_head.weight"].bfloat16()
        for name in [name for name in tensors if name.endswith("_scale_inv")]:
            rounding = torch.Tensor.bfloat16 if is_float else up_to_a_power_of_two
            codes, scales = plain_fp8(state[name[:-10]].bfloat16(), (8, 8), rounding)
            tensors[name[:-10]] = codes
            tensors[name] = (
                scales if is_float else scales.to(torch.float8_e8m0fnu).view(scale_dtype)
            )

    rollout = rollout_of(model, tmp_path / "rollout", SMALL, edit)
    folder = synced(model if as_module else state, tmp_path, rollout)
    assert wp.inspect(tmp_path / "stream").versions[0].digest == wp.digest(rollout)
    assert config_in(folder) == config_in(rollout)
    assert (folder / "tokenizer.json").exists()
    assert not caplog.records


def test_a_rollout_checkpoint_that_the_recipe_cannot_give_is_refused(tmp_path):
    model = build("dense")
    edits = {
        "g_idx.*calibration": lambda t: t.update({f"{UP}_g_idx": torch.ones(1)}),
        "lack.*up_proj.bias": lambda t: t.update({UP[:-6] + "bias": torch.ones(1)}),
        r"scale_inv.*\[6, 4\].*\[1\]": lambda t: t.update({f"{UP}_scale_inv": torch.ones(1)}),
        "zero_point.*symmetric": lambda t: t.update({f"{UP}_zero_point": torch.ones(1)}),
        "model.norm.weight.*no such tensor": lambda t: t.pop("model.norm.weight"),
        "no tensor .weight_scale_inv": lambda t: [t.pop(n) for n in list(t) if "scale" in n],
    }
    for number, (cause, edit) in enumerate(edits.items()):
        rollout = rollout_of(model, tmp_path / str(number), SMALL, edit)
        with pytest.raises(wp.Error, match=cause):
            digest_of(model, rollout, tmp_path / "run")
    assert not (tmp_path / "run/head").exists()

    draft = {"mtp.norm.weight": torch.ones(1)}
    rollout = rollout_of(model, tmp_path / "draft", SMALL, lambda tensors: tensors.update(draft))
    with pytest.raises(wp.InvalidArgument, match=r"float16, but .* is bfloat16"):
        wp.Publisher(tmp_path / "run", quantize=rollout, dtype="float16")
    assert "mtp.norm.weight" in stored(synced(model, tmp_path / "whole", rollout))
    shard = rollout / "model-00002-of-00002.safetensors"
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(wp.CorruptData, match=shard.name):
        wp.Publisher(tmp_path / "run", quantize=rollout)


@pytest.mark.parametrize(
    ("recipe", "cause"),
    [
        ({"quant_method": "awq", "bits": 4}, "awq"),
        ({"model_type": "llama"}, "no quantization_config"),
        (8, "int"),
        (fp8(activation_scheme="static"), "activation_scheme need calibration"),
        (fp8(fmt="e5m2"), "e5m2"),
        (fp8(expert_dtype="fp4"), "expert_dtype"),
        (fp8(modules_to_convert=["embed_tokens"]), "modules_to_convert"),
        (fp8(smoothing=0.5), "smoothing"),
        (fp8(weight_block_size=None), "weight_block_size"),
        (fp8((0, 128)), "weight_block_size"),
        (fp8(modules_to_not_convert="lm_head"), "list of names"),
        (fp8(modules_to_not_convert=["*.gate"]), "not valid"),
        (int4(actorder="group"), "actorder"),
        (int4(rounding="up"), "rounding"),
        (int4(16, type="float", strategy="tensor_group"), "format for float4"),
        (int4(type="float"), 'format for float4 weights is "pack-quantized"'),
        (compressed("mxfp8-quantized", **MX | {"group_size": 64}), "group_size is 64"),
        (int4() | {"format": "marlin-24"}, "marlin-24"),
        (int4() | {"kv_cache_scheme": {"num_bits": 8}}, "kv_cache_scheme"),
        (int4() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
        (int4() | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        (int4() | {"config_groups": {"W9": ["Linear"]}}, "W9"),
        (int4() | {"format": None, "config_groups": {"FP8": ["Linear"]}}, "FP8.weights.strategy"),
        (int4() | {"format": None, "config_groups": {"NVFP4": ["Linear"]}}, "NVFP4.*calibration"),
        (
            compressed("int-quantized", {"num_bits": 8}, strategy="channel"),
            "input_act.*calibration",
        ),
        ({"expert_dtype": "fp4", "quantization_config": fp8()}, "expert_dtype"),
        ({"text_config": {"expert_dtype": "fp4"}, "quantization_config": fp8()}, "expert_dtype"),
        ({"text_config": {"quantization_config": int4()}, "quantization_config": fp8()}, "second"),
        (fp8(store_dtype="mxfp4"), "store_dtype"),
        (int4() | {"config_groups": {}}, "config_groups"),
        (int4() | {"ignore": ["re:("]}, "not valid"),
        (compressed("float-quantized", type="float"), 'strategy is "tensor"'),
    ],
)
def test_a_recipe_that_is_not_wholly_supported_is_refused_at_once(recipe, cause, tmp_path):
    with pytest.raises(wp.InvalidArgument, match=cause):
        wp.Publisher(tmp_path / "run", quantize=recipe)
    assert not (tmp_path / "run").exists()


def test_weights_that_do_not_suit_the_recipe_publish_nothing(tmp_path):
    model = build("dense", torch.float32)
    state = model.state_dict()
    embeddings = int4(8)
    embeddings["config_groups"]["group_0"]["targets"].append("Embedding")
    heads = int4(8) | {"ignore": []}
    heads["config_groups"]["group_0"]["targets"].append("lm_head")
    for weights, recipe, options, cause in [
        (build("tied"), heads, {}, "lm_head.*tied"),
        (model, int4(32), {}, "down_proj.*48 columns"),
        (model, SMALL, {"keep": "*up_proj*", "dtype": "bfloat16"}, "must stay float32"),
        (state, SMALL, {"keep": "typo"}, "keep pattern"),
        (model, embeddings, {}, "embed_tokens"),
        (model, fp8((32, 32)), {}, "transformers would load other weights"),
        ({"norm.weight": torch.ones(4)}, SMALL, {}, "none of the layers"),
        (state | {UP: state[UP].to(torch.float8_e4m3fn)}, SMALL, {}, "quantised already"),
        (state | {UP: state[UP].double().numpy()}, SMALL, {}, "up_proj.*float64"),
        (state | {UP: state[UP].to("meta")}, SMALL, {}, "up_proj.*meta"),
        (state | {"extra": [1]}, SMALL, {}, "extra.*list"),
    ]:
        with pytest.raises(wp.InvalidArgument, match=cause):
            digest_of(weights, recipe, tmp_path / "run", **options)
        assert not (tmp_path / "run/head").exists()


@pytest.mark.parametrize("recipe", [SMALL, int4(8), int4(8, symmetric=False)])
@pytest.mark.parametrize("value", [math.nan, -math.inf])
def test_a_step_that_is_not_finite_is_refused_and_the_next_goes_on(recipe, value, tmp_path):
    state = build("dense").state_dict()
    publisher = wp.Publisher(tmp_path, quantize=recipe)
    first, broken = publisher.publish(state, 0), state[UP].clone()
    broken[-1, -1] = value
    with pytest.raises(wp.InvalidArgument, match=r"up_proj.*NaN, an infinity"):
        publisher.publish(state | {UP: broken}, 1)
    again = publisher.publish(state, 2)
    assert (again.sequence, again.digest, again.is_anchor) == (2, first.digest, False)


def test_a_stream_never_keeps_a_config_of_unquantised_weights(tmp_path):
    model = build("dense")
    folder = synced(model, tmp_path, None)
    publisher = wp.Publisher(tmp_path / "stream", quantize=SMALL)
    with pytest.raises(wp.SchemaMismatch, match="anchor"):
        publisher.publish(model, 1)
    publisher.publish(iter(model.state_dict().items()), 1, anchor=True)
    wp.sync(tmp_path / "stream", folder)
    assert config_in(folder)["quantization_config"] == SMALL


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recipe_saved_on_windows_gives_the_same_folder(encoding, tmp_path):
    model = build("dense")
    clean = synced(model, tmp_path / "clean", SMALL)
    (tmp_path / "recipe").mkdir()
    path = tmp_path / "recipe/config.json"
    path.write_text((clean / "config.json").read_text(), encoding, newline="\r\n")
    for number, recipe in enumerate([path, path.parent]):
        folder = synced(model, tmp_path / str(number), recipe)
        assert (stored(folder), config_in(folder)) == (stored(clean), config_in(clean))
    path.write_text('{"quant_method": "fp8",}')
    with pytest.raises(wp.InvalidArgument, match=r"config\.json.*line 1"):
        wp.Publisher(tmp_path / "run", quantize=path)
    with pytest.raises(wp.NotFound, match="nowhere"):
        wp.Publisher(tmp_path / "run", quantize=tmp_path / "nowhere")


def test_the_profilers_count_what_a_publisher_sends(tmp_path):
    model = build("dense", torch.float32)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    options = {"dtype": "bfloat16", "quantize": SMALL}
    live, publisher = (
        OptimizerProfiler(model, optimizer, **options),
        wp.Publisher(tmp_path, **options),
    )
    sent, folders = [], [tmp_path / f"step-{step}" for step in (9, 10, 11)]
    for folder in folders:
        if sent:
            model(input_ids=torch.arange(8)[None]).logits.square().sum().backward()
            optimizer.step()
        model.save_pretrained(folder)
        sent.append(publisher.publish(model, 0))
    for profile in (live.profile(), wp.profile(sorted(folders), **options)):
        steps = profile.to_dict()["steps"]
        assert [step["changed"] for step in steps] == [each.changed for each in sent[1:]]
        assert profile.to_dict()["dense_bytes"] == sent[0].dense_bytes
    with pytest.raises(wp.InvalidArgument, match="as it was published"):
        wp.profile(tmp_path, quantize=SMALL)


def test_a_range_that_overflows_its_scale_is_refused(tmp_path):
    weight = torch.zeros(8, 8, dtype=torch.float16)
    weight[0, :2] = torch.tensor([40000.0, -40000.0])
    with pytest.raises(wp.InvalidArgument, match="range that no scale can cover"):
        wp.Publisher(tmp_path, quantize=int4(8, symmetric=False)).publish({"up.weight": weight}, 0)


@pytest.mark.parametrize(
    ("plain", "spelt"),
    [
        (SMALL, SMALL | {"fmt": "float8_e4m3fn"}),
        (int4(8), int4(8, observer="mse")),
        (int4(8), int4(8, actorder="weight")),
        (int4(8), int4(8, actorder="static")),
    ],
)
def test_keys_that_leave_the_format_as_it_is_change_no_tensor(plain, spelt, tmp_path):
    model = build("dense")
    assert stored(synced(model, tmp_path / "a", plain)) == stored(
        synced(model, tmp_path / "b", spelt)
    )


@pytest.mark.parametrize("router", ["shared_expert_gate", "router.proj", "gate.wg"])
@pytest.mark.parametrize("form", [lambda model: model, torch.nn.Module.state_dict])
def test_a_router_that_is_a_linear_layer_is_not_quantised(router, form, tmp_path):
    *parents, last = router.split(".")
    model = holder = torch.nn.ModuleDict({"gate_proj": torch.nn.Linear(8, 8, bias=False)})
    for name in parents:
        holder[name] = torch.nn.ModuleDict()
        holder = holder[name]
    holder[last] = torch.nn.Linear(8, 8, bias=False)
    wp.Publisher(tmp_path, quantize=SMALL).publish(form(model), 0)
    dtypes = {each.name: each.dtype for each in wp.inspect(tmp_path).tensors}
    assert (dtypes["gate_proj.weight"], dtypes[f"{router}.weight"]) == ("F8_E4M3", "F32")


def test_the_callback_keeps_the_rollout_checkpoints_tokenizer(tmp_path):
    model = build("dense")
    rollout = synced(model, tmp_path, SMALL)
    (rollout / "tokenizer.json").write_text("{}")
    arguments = tf.TrainingArguments(
        tmp_path / "out", max_steps=1, use_cpu=True, save_strategy="no"
    )
    data = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}]
    callback = wp.transformers.PublishCallback(tmp_path / "run", quantize=rollout)
    tf.Trainer(model, arguments, train_dataset=data, callbacks=[callback]).train()
    wp.sync(tmp_path / "run", tmp_path / "worker")
    assert (tmp_path / "worker/tokenizer.json").read_text() == "{}"


def test_the_callback_publishes_what_a_publisher_would(tmp_path):
    model = build("tied", torch.float32)
    options = {"dtype": "bfloat16", "quantize": int4(8)}
    arguments = tf.TrainingArguments(
        tmp_path / "out", max_steps=2, learning_rate=0.01, use_cpu=True, save_strategy="no"
    )
    data = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}] * 8
    callback = wp.transformers.PublishCallback(tmp_path / "run", **options)
    tf.Trainer(model, arguments, train_dataset=data, callbacks=[callback]).train()
    wp.sync(tmp_path / "run", tmp_path / "worker")
    fresh = synced(model, tmp_path, int4(8), dtype="bfloat16")
    assert len({version.digest for version in wp.inspect(tmp_path / "run").versions}) == 3
    assert stored(tmp_path / "worker") == stored(fresh)
    assert config_in(tmp_path / "worker") == config_in(fresh)
