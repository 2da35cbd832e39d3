"""Makes a CPU server behave as on an H100, by vLLM's own functions. SHIM_HOPPER picks how."""

import asyncio

import torch
import torch_cpu_platform
from vllm.model_executor.kernels.linear.scaled_mm.cpu import CPUFp8BlockScaledMMKernel
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as method
from vllm.model_executor.layers.fused_moe.config import FusedMoEParallelConfig
from vllm.model_executor.layers.fused_moe.oracle import unquantized as oracle
from vllm.model_executor.layers.quantization.utils import fp8_utils
from vllm.v1.engine.core_client import AsyncMPClient


def permuted_experts():
    """The default kernel for BF16 experts wants their gate and up rows interleaved."""
    backend = oracle.UnquantizedMoeBackend.FLASHINFER_CUTEDSL
    plain = torch_cpu_platform.cpu_fused_moe

    def convert(_, **given):
        return oracle.convert_to_unquantized_kernel_format(backend, **given)

    def cpu_fused_moe(out, x, w13, *rest):
        experts, rows, columns = w13.shape
        blocks = w13.view(experts, rows // 64, 2, 32, columns)
        halves = [blocks[:, :, half].reshape(experts, -1, columns) for half in (1, 0)]
        plain(out, x, torch.cat(halves, 1), *rest)

    method.convert_to_unquantized_kernel_format = convert
    torch_cpu_platform.op(cpu_fused_moe)


def requantised():
    """DeepGEMM wants scales that are powers of two, so block FP8 is decoded and coded again."""
    stock = CPUFp8BlockScaledMMKernel.process_weights_after_loading

    def process(kernel, layer):
        fp8_utils.requant_weight_ue8m0_inplace(layer.weight.data, layer.weight_scale_inv.data)
        stock(kernel, layer)

    CPUFp8BlockScaledMMKernel.process_weights_after_loading = process


def skewed_engines():
    """Data-parallel MoE engines meet at each step, and all but the first get each commit late."""
    make, send = FusedMoEParallelConfig.make, AsyncMPClient._call_utility_async

    async def late(self, utility, *arguments, engine):
        if arguments[:1] == ("weightpulse_commit",) and engine != self.core_engines[0]:
            await asyncio.sleep(0.05)
        return await send(self, utility, *arguments, engine=engine)

    # A CPU cannot exchange tokens, so each rank keeps all experts.
    FusedMoEParallelConfig.make = staticmethod(lambda **given: make(**given | {"dp_size_": 1}))
    AsyncMPClient._call_utility_async = late
