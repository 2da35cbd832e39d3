"""Experts that a checkpoint holds in one tensor, and NVFP4, whose scales span several tensors."""

import json

import pytest
import safetensors.torch
import torch
import transformers as tf
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import weightpulse as wp
from support.models import CAUSAL, SIZES, build, held, stored
from support.recipes import digest_of, fp8, int4, nvfp4_rollout, plain_fp8, synced, tensors_in
from support.weights import bits

EXPERTS = "model.layers.0.mlp.experts"


def fused(is_transposed, hidden=64, width=32):
    """By default the gate and up projections are square, so only their neighbour orients them."""
    shapes = {"gate_up_proj": (3, 2 * width, hidden), "down_proj": (3, hidden, width)}
    made = {f"{EXPERTS}.{name}": torch.randn(shape).bfloat16() for name, shape in shapes.items()}
    return made, {n: t.mT.contiguous() if is_transposed else t for n, t in made.items()}


def apart(plain):
    gate, up = plain[f"{EXPERTS}.gate_up_proj"].chunk(2, 1)
    parts = {"gate_proj": gate, "up_proj": up, "down_proj": plain[f"{EXPERTS}.down_proj"]}
    return {f"{EXPERTS}.{e}.{n}.weight": t[e].clone() for n, t in parts.items() for e in range(3)}


@pytest.mark.parametrize("is_transposed", [False, True])
def test_fused_experts_in_fp8_are_quantised_one_by_one(is_transposed, tmp_path):
    plain, given = fused(is_transposed, hidden=60)
    expected = {}
    for name, tensor in plain.items():
        parts = zip(*(plain_fp8(expert, (16, 8)) for expert in tensor), strict=True)
        codes, scales = (torch.stack(p).mT if is_transposed else torch.stack(p) for p in parts)
        expected |= {name: codes.contiguous(), f"{name}_scale_inv": scales.contiguous()}
    assert stored(synced(given, tmp_path, fp8((16, 8)))) == bits(expected)


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("form", [dict, lambda given: iter(given.items())])
def test_compressed_tensors_takes_the_experts_apart(form, is_transposed, tmp_path):
    plain, given = fused(is_transposed)
    recipe = int4(16, symmetric=False)
    expected = digest_of(apart(plain), recipe, tmp_path / "apart")
    assert digest_of(form(given), recipe, tmp_path / "fused") == expected


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("layout", ["apart", "fused", "transposed"])
def test_the_rollout_checkpoint_decides_the_layout(layout, is_transposed, tmp_path):
    plain, given = fused(is_transposed)
    layouts = {"apart": apart(plain), "fused": plain}
    weights = layouts.get(layout, {n: t.mT for n, t in plain.items()})
    rollout = synced(weights, tmp_path, fp8((16, 16)))
    (rollout / "config.json").write_text(json.dumps({"quantization_config": fp8((16, 16))}))
    assert digest_of(given, rollout, tmp_path / "run") == wp.digest(rollout)


def test_experts_that_no_loader_could_take_are_refused(tmp_path):
    _, given = fused(False)
    biased = given | {f"{EXPERTS}.gate_up_proj_bias": torch.ones(3, 64)}
    for weights, recipe, cause in [
        (given, fp8((24, 8)), "32 rows, which blocks of 24"),
        ({f"{EXPERTS}.down_proj": torch.ones(3, 8, 8)}, fp8(), "layout is known only"),
        (biased, fp8((8, 8)), "mxfp4"),
        (biased, int4(8), "mxfp4"),
    ]:
        with pytest.raises(wp.InvalidArgument, match=cause):
            digest_of(weights, recipe, tmp_path)


def test_gpt_oss_gets_back_the_values_of_its_release(tmp_path):
    sizes = SIZES | {"hidden_size": 64, "intermediate_size": 64, "head_dim": 32}
    config = tf.GptOssConfig(**sizes, num_local_experts=3, num_experts_per_tok=2)
    model = CAUSAL.from_config(config, dtype=torch.bfloat16)
    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
    recipe = {"quant_method": "mxfp4", "modules_to_not_convert": skipped}
    release = synced(model, tmp_path, recipe)
    made, trained = tensors_in(release), CAUSAL.from_pretrained(release)
    for name in (f"{EXPERTS}.gate_up_proj", f"{EXPERTS}.down_proj"):
        values = convert_moe_packed_tensors(made[f"{name}_blocks"], made[f"{name}_scales"])
        assert torch.equal(values, trained.get_parameter(name))
        original = model.get_parameter(name).mT.unflatten(-1, (-1, 32))
        # The widest gap is from 4 to 6, and a block's largest weight is more than 3.
        error = (values.mT.unflatten(-1, (-1, 32)) - original).abs().amax(-1)
        assert (error <= original.abs().amax(-1) / 4).all()
    again = synced(trained.state_dict(), tmp_path / "again", release)
    assert held(CAUSAL.from_pretrained(again)) == held(trained)


def nvfp4_by_the_library(matrix, global_scale, recipe):
    scheme = QuantizationScheme.model_validate(recipe["config_groups"]["group_0"])
    groups = matrix.unflatten(1, (-1, 16))
    scale, _ = calculate_qparams(groups.amin(2), groups.amax(2), scheme.weights, global_scale)
    given = {"weight": matrix, "weight_scale": scale, "weight_global_scale": global_scale}
    return BaseCompressor.get_value_from_registry(recipe["format"]).compress(given, scheme)


@pytest.mark.parametrize("form", [dict, lambda given: iter(given.items())])
def test_nvfp4_holds_the_rollouts_scales_while_they_cover_the_weights(form, tmp_path):
    model = build("dense")
    rollout, state = nvfp4_rollout(model, tmp_path / "rollout"), model.state_dict()
    recipe, first = json.loads((rollout / "config.json").read_text()), tensors_in(rollout)
    attention = "model.layers.1.self_attn"
    publisher = wp.Publisher(tmp_path / "run", quantize=rollout)
    for step, (growth, halvings) in enumerate([(1, 0), (1.02, 0), (1.1, 1), (2, 2)]):
        for name in ("k_proj", "v_proj", "q_proj"):
            state[f"{attention}.{name}.weight"] *= growth if step < 3 or name == "v_proj" else 1
        if step == 3:
            state[f"{attention}.v_proj.weight"][0, 0] = (
                3 * 448 * 6 / first[f"{attention}.v_proj.weight_global_scale"]
            )
        publisher.publish(form(state), step)
        wp.sync(tmp_path / "run", tmp_path / "worker")
        expected = dict(first)
        for layer in (n.removesuffix(".weight_packed") for n in first if n.endswith("_packed")):
            moves = layer.startswith(attention) and not layer.endswith("o_proj")
            scale = first[f"{layer}.weight_global_scale"] / 2 ** (halvings if moves else 0)
            made = nvfp4_by_the_library(
                state[f"{layer}.weight"], scale, recipe["quantization_config"]
            )
            expected |= {f"{layer}.{part}": tensor for part, tensor in made.items()}
        assert stored(tmp_path / "worker") == bits(expected)
    assert f"{attention}.q_proj.input_global_scale" in expected


def test_static_scales_come_from_the_rollout_checkpoint(tmp_path):
    model = build("dense")
    rollout = synced(model, tmp_path, fp8((8, 8)))
    scales = ["model.layers.0.mlp.up_proj.input_scale", "model.layers.1.self_attn.k_scale"]
    tensors = {n: t.clone() for n, t in tensors_in(rollout).items()}
    safetensors.torch.save_file(
        tensors | {name: torch.rand(()) for name in scales}, rollout / "model.safetensors"
    )
    config = rollout / "config.json"
    config.write_text(config.read_text().replace('"dynamic"', '"static"'))
    assert digest_of(model, rollout, tmp_path / "run") == wp.digest(rollout)
    with pytest.raises(wp.InvalidArgument, match=r"activation_scheme.*calibration"):
        wp.Publisher(tmp_path / "other", quantize=config)
