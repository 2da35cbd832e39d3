"""Recipes as they stand in real checkpoints, and what their makers' own code does with them."""

import copy
import json

import safetensors.torch
import torch

import weightpulse as wp


def fp8(block=(128, 128), **more):
    return {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "fmt": "e4m3",
        "weight_block_size": list(block),
        **more,
    }


def compressed(form, activations=None, **weights):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    return {
        "quant_method": "compressed-tensors",
        "format": form,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": ["lm_head"],
    }


def int4(group_size=128, **more):
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "symmetric": True}
    return compressed("pack-quantized", **weights | {"group_size": group_size} | more)


DYNAMIC = {"num_bits": 8, "type": "float", "strategy": "token", "dynamic": True}
MX = {"type": "float", "strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
COMPRESSED = {
    "int4": int4(32),
    "int4 asymmetric": int4(32, symmetric=False),
    "int3": int4(32, num_bits=3),
    "int8 by channel": compressed("int-quantized", DYNAMIC | {"type": "int"}, strategy="channel"),
    "fp8 by channel": compressed("float-quantized", DYNAMIC, type="float", strategy="channel"),
    "fp8 weights alone": compressed("naive-quantized", type="float", strategy="channel"),
    "fp8 by block": compressed(
        "float-quantized", DYNAMIC, type="float", strategy="block", block_structure=[24, 32]
    ),
    "mxfp4": compressed("mxfp4-pack-quantized", num_bits=4, **MX),
    "mxfp8": compressed("mxfp8-quantized", **MX),
}
FORMATS = COMPRESSED | {
    "int5 asymmetric": int4(32, symmetric=False, num_bits=5),
    "int7 by channel": compressed("pack-quantized", num_bits=7, strategy="channel"),
    "int8 asymmetric": compressed(
        "int-quantized", DYNAMIC | {"type": "int"}, strategy="channel", symmetric=False
    ),
}


def awkward(dtype, rows=75, columns=160):
    """Each row has a magnitude of its own, and some have zeros or only one sign."""
    torch.manual_seed(0)
    least, most = (-24, 12) if dtype == torch.float16 else (-135, 120)
    matrix = torch.randn(rows, columns) * 2.0 ** torch.linspace(least, most, rows)[:, None]
    matrix[::7, ::3], matrix[1::7, ::5], matrix[2::14] = 0.0, -0.0, 0.0
    matrix[3::7], matrix[4::7] = matrix[3::7].abs(), -matrix[4::7].abs()
    return matrix.to(dtype)


def synced(weights, folder, recipe, **options):
    """Publish one step, and return the folder that a worker gets."""
    with wp.Publisher(folder / "stream", quantize=recipe, **options) as publisher:
        publisher.publish(weights, 0)
    wp.sync(folder / "stream", folder / "synced")
    return folder / "synced"


def tensors_in(folder):
    return safetensors.torch.load_file(folder / "model.safetensors")


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def digest_of(weights, recipe, folder, **options):
    return wp.Publisher(folder, quantize=recipe, **options).publish(weights, 0).digest


def nvfp4_rollout(model, folder):
    """A checkpoint with NVFP4's tensors, whose global scales cover `model`. Its codes are zeros."""
    fields = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
    fields |= {"scale_dtype": "torch.float8_e4m3fn"}
    recipe = compressed("nvfp4-pack-quantized", fields | {"dynamic": "local"}, **fields)
    model.save_pretrained(folder)
    tensors = {name: tensor.clone() for name, tensor in tensors_in(folder).items()}
    matrices = {n[:-7]: tensors.pop(n) for n in list(tensors) if n.endswith("_proj.weight")}
    for layer, matrix in matrices.items():
        block, _, own = layer.rpartition(".")
        groups = [("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), (own,)]
        fused = next(each for each in groups if own in each)
        largest = max(matrices[f"{block}.{each}"].abs().max().float() for each in fused)
        rows, columns = matrix.shape
        tensors |= {
            f"{layer}.weight_packed": torch.zeros(rows, columns // 2, dtype=torch.uint8),
            f"{layer}.weight_scale": torch.zeros(rows, columns // 16).to(torch.float8_e4m3fn),
            # The nudge keeps layers that are not fused from having one scale by chance.
            f"{layer}.weight_global_scale": (448 * 6 / largest - len(fused) / 8).reshape(1),
            f"{layer}.input_global_scale": torch.tensor([100.0]),
        }
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = config_in(folder) | {"quantization_config": recipe}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def by_blocks(matrix, height, width, reduce):
    rows = [band.split(width, 1) for band in matrix.split(height)]
    return torch.stack([torch.stack([reduce(block) for block in row]) for row in rows])


def spread(scales, block, shape):
    grown = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    return grown[: shape[0], : shape[1]]


def plain_fp8(matrix, block, round_scale=lambda scales: scales):
    """The format as it is defined, a block at a time."""
    scales = round_scale(by_blocks(matrix.float(), *block, lambda each: each.abs().max()) / 448)
    scaled = matrix.float() / spread(scales.float(), block, matrix.shape)
    return scaled.clamp(-448, 448).to(torch.float8_e4m3fn), scales


@torch.no_grad()
def compressed_by_the_library(model, recipe):
    """Its whole flow for a model, with scales from each block's least and greatest weight."""
    # The GPU kit has no compressed-tensors.
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    model = copy.deepcopy(model)
    config = QuantizationConfig.model_validate(recipe | {"quantization_status": "frozen"})
    apply_quantization_config(model, config, show_progress=False)
    for layer in model.modules():
        if scheme := getattr(layer, "quantization_scheme", None):
            weights = scheme.weights
            block = weights.block_structure or (1, weights.group_size or layer.in_features)
            ends = [by_blocks(layer.weight, *block, end) for end in (torch.min, torch.max)]
            layer.weight_scale.data, layer.weight_zero_point.data = calculate_qparams(
                *ends, weights
            )
    ModelCompressor.from_pretrained_model(model).compress_model(model)
    return model
