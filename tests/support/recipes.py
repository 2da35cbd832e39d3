"""Recipes as they stand in real checkpoints, and what their makers' own code does with them."""

import copy

import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams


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
