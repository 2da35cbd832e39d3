"""Each format's arithmetic is that of its makers' own code."""

import pytest
import safetensors.torch
import torch
from compressed_tensors.quantization.quant_scheme import PRESET_SCHEMES, preset_name_to_scheme

import weightpulse as wp
from support.models import held, stored
from support.programs import cli
from support.recipes import (
    FORMATS,
    awkward,
    compressed_by_the_library,
    config_in,
    digest_of,
    fp8,
    synced,
    tensors_in,
)
from support.weights import bits


def layer_of(matrix):
    model = torch.nn.ModuleDict({"up": torch.nn.Linear(*matrix.shape[::-1], bias=False)})
    model.up.weight.data = matrix
    return model


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("name", FORMATS)
def test_weights_of_any_size_get_the_codes_of_compressed_tensors(name, dtype, tmp_path):
    model = layer_of(awkward(dtype))
    ours = stored(synced(model.state_dict(), tmp_path, FORMATS[name]))
    assert ours == held(compressed_by_the_library(model, FORMATS[name]))


@pytest.mark.parametrize("name", ["int4 asymmetric", "int3", "fp8 by block", "mxfp4"])
def test_a_matrix_of_several_cells_on_several_threads(name, tmp_path):
    model = layer_of(torch.randn(2500, 2400).bfloat16())
    ours = stored(synced(model.state_dict(), tmp_path, FORMATS[name], threads=3))
    assert ours == held(compressed_by_the_library(model, FORMATS[name]))


@pytest.mark.parametrize("preset", sorted(PRESET_SCHEMES.keys() - {"UNQUANTIZED"}))
def test_presets_are_those_of_compressed_tensors(preset, tmp_path):
    model = layer_of(torch.randn(128, 128).bfloat16())
    recipe = {"quant_method": "compressed-tensors", "config_groups": {preset: ["Linear"]}}
    (tmp_path / "files").mkdir()
    (tmp_path / "files/config.json").write_text("{}")
    if preset == "FP8" or preset.startswith(("MXFP6", "NVFP4")):
        with pytest.raises(wp.InvalidArgument, match=r"preset|calibration|strategy"):
            digest_of(model, recipe, tmp_path)
        return
    folder = synced(model.state_dict(), tmp_path, recipe, files=tmp_path / "files")
    assert stored(folder) == held(compressed_by_the_library(model, recipe))
    theirs = preset_name_to_scheme(preset, ["Linear"])
    ours = config_in(folder)["quantization_config"]["config_groups"][preset]
    assert type(theirs).model_validate(ours | {"format": None}).model_dump() == theirs.model_dump()


def test_scales_that_are_powers_of_two_survive_quantising_again(tmp_path):
    """vLLM decodes such weights and codes them again, wherever it uses DeepGEMM."""
    matrix = (0.02 * torch.randn(256, 256)).bfloat16()
    matrix[:8, :8], matrix[8:16, :8] = 0, 1e-7
    made = tensors_in(synced({"up.weight": matrix}, tmp_path, fp8((8, 8), scale_fmt="ue8m0")))
    codes, scales = made["up.weight"].view(32, 8, 32, 8), made["up.weight_scale_inv"]
    values = codes.float() * scales[:, None, :, None]
    again = (values.abs().amax((1, 3)).clamp(min=1e-4) / 448).log2().ceil().exp2()
    recoded = (values / again[:, None, :, None]).to(codes.dtype)
    assert bits({"codes": recoded, "scales": again}) == bits({"codes": codes, "scales": scales})


def test_the_command_quantises_as_a_publisher_does(tmp_path):
    state = {"up.weight": torch.randn(256, 256), "norm.weight": torch.ones(256)}
    (tmp_path / "recipe.json").write_text('{"quant_method": "fp8"}')
    options = ["--dtype", "bfloat16", "--quantize", tmp_path / "recipe.json"]
    for step in range(3):
        state["up.weight"][step] += 1
        safetensors.torch.save_file(state, tmp_path / f"{step}.safetensors")
        base = ["--base", tmp_path / "1.safetensors"] if step == 2 else []
        cli(
            "publish",
            tmp_path / f"{step}.safetensors",
            tmp_path / "run",
            "--step",
            step,
            *base,
            *options,
        )
        newest = wp.inspect(tmp_path / "run").versions[-1]
        assert newest.digest == digest_of(state, fp8(), tmp_path / str(step), dtype="bfloat16")
    assert [link.start for link in wp.inspect(tmp_path / "run").links] == [0, 1, 2]
