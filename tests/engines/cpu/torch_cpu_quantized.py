"""The operators of vLLM's FP8 and INT4 kernels for CPUs, in torch. How it loads them is its own."""

import torch
from torch.nn.functional import linear
from torch_cpu_platform import arrange, cpu_fused_moe, op


def dequantized(weight, scales, block):
    scales = scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
    return (weight.float() * scales[..., : weight.shape[-2], : weight.shape[-1]]).bfloat16()


def rearrange(weight):
    return arrange(weight.view(torch.uint8)).view(weight.dtype)


def convert_weight_packed(weight):
    return rearrange(weight).clone()


def fp8_scaled_mm_cpu(x, weight, scales, block, bias, dtype, is_packed):
    return linear(x, dequantized(rearrange(weight), scales, block), bias)


def fused_experts_cpu(out, x, w13, w2, weights, ids, _, scales13, scales2, *more):
    w13, w2 = (
        arrange(dequantized(rearrange(w), scales, more[3]))
        for w, scales in ((w13, scales13), (w2, scales2))
    )
    cpu_fused_moe(out, x, w13, w2, None, None, weights, ids, False, "silu", None)


def nibbles(words):
    return (words[..., None] >> torch.arange(0, 32, 4) & 15).flatten(-2)


def cpu_gemm_wna16(x, packed, out, scales, zeros, bias, *_):
    """Each row of `packed` holds 16 outputs for one input after another."""
    inputs = x.shape[1]
    codes = (
        nibbles(packed).view(-1, inputs, 16).transpose(0, 1).reshape(len(scales), -1, out.shape[1])
    )
    weight = (codes - (8 if zeros is None else nibbles(zeros)[:, None])) * scales[:, None]
    out.copy_(linear(x, weight.view(inputs, -1).T, bias))


def register():
    from vllm.model_executor.kernels.linear.scaled_mm.cpu import CPUFp8BlockScaledMMKernel
    from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUExpertsFp8

    for each in (convert_weight_packed, fp8_scaled_mm_cpu, fused_experts_cpu, cpu_gemm_wna16):
        op(each)
    # The real ones need AMX.
    CPUFp8BlockScaledMMKernel.is_supported = classmethod(lambda *_: (True, None))
    CPUExpertsFp8._supports_current_device = staticmethod(lambda: True)
