"""Lets SGLang load, but not run, FP8 by channel (SHIM_QUANTIZED) and draft models (SHIM_DRAFT)."""

import os


def register():
    if os.environ.get("SHIM_DRAFT"):
        from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool
        from sglang.srt.speculative.draft_utils import DraftBackendFactory

        MHATokenToKVPool._init_kv_copy_and_warmup = lambda _: None
        DraftBackendFactory._create_backend = lambda *_, **__: None
    if not os.environ.get("SHIM_QUANTIZED"):
        return
    from sglang.srt.layers.quantization.compressed_tensors import compressed_tensors
    from sglang.srt.layers.quantization.compressed_tensors.schemes import (
        compressed_tensors_w8a8_fp8,
    )

    compressed_tensors.CompressedTensorsConfig._check_scheme_supported = lambda *_, **__: True
    compressed_tensors._is_cpu = compressed_tensors_w8a8_fp8._is_cpu = False
