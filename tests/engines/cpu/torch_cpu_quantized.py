"""The operators of vLLM's FP8, INT4 and MXFP4 kernels for CPUs, in torch. It loads them its way."""

import torch
from torch.nn.functional import linear
from torch_cpu_platform import arrange, cpu_fused_moe, op


def dequantized(weight, scales, block):
    scales = scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
    return (weight.float() * scales[..., : weight.shape[-2], : weight.shape[-1]]).bfloat16()


def rearrange(weight):
    return arrange(weight.view(torch.uint8)).view(weight.dtype)


def mix_nibbles(codes):
    """Like a real MXFP4 packing, this moves half bytes. It is its own inverse."""
    return codes & 0x0F | codes.flip(-2) & 0xF0


def convert_weight_packed(weight):
    return mix_nibbles(weight) if weight.dtype == torch.uint8 else rearrange(weight).clone()


def convert_scale_packed(scales):
    return scales.mT.contiguous().view(scales.shape)


def from_mxfp4(packed, scales):
    codes = mix_nibbles(packed)
    codes = torch.stack([codes & 15, codes >> 4], -1).flatten(-2).long()
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes & 7] * (1 - 2 * (codes >> 3))
    powers = scales.view(len(scales), -1, scales.shape[1]).mT.float() - 127
    return values * powers.exp2().repeat_interleave(32, -1)


def gpt_oss_experts(out, x, w13, w2, weights, ids, bias13, bias2, alpha, limit):
    total = torch.zeros(out.shape)
    for expert in ids.unique().tolist():
        rows, slots = (ids == expert).nonzero(as_tuple=True)
        both = (x[rows].float() @ w13[expert].T + bias13[expert]).clamp(max=limit)
        gate, up = both[:, ::2], both[:, 1::2].clamp(min=-limit)
        hidden = gate * torch.sigmoid(alpha * gate) * (up + 1)
        total[rows] += (hidden @ w2[expert].T + bias2[expert]) * weights[rows, slots, None]
    out.copy_(total)


def fp8_scaled_mm_cpu(x, weight, scales, block, bias, dtype, is_packed):
    return linear(x, dequantized(rearrange(weight), scales, block), bias)


def fused_experts_cpu(out, x, w13, w2, weights, ids, _, scales13, scales2, *more):
    if w13.dtype == torch.uint8:
        w13, w2 = from_mxfp4(w13, scales13), from_mxfp4(w2, scales2)
        gpt_oss_experts(out, x, w13, w2, weights, ids, *more[4:8])
        return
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
    from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUExpertsFp8, CPUExpertsMxfp4

    for each in (convert_weight_packed, fp8_scaled_mm_cpu, fused_experts_cpu, cpu_gemm_wna16):
        op(each)
    op(convert_scale_packed)
    # The real ones need AMX.
    CPUFp8BlockScaledMMKernel.is_supported = classmethod(lambda *_: (True, None))
    for experts in (CPUExpertsFp8, CPUExpertsMxfp4):
        experts._supports_current_device = staticmethod(lambda: True)
