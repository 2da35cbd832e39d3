"""With SHIM_QUANTIZED, SGLang loads FP8 by channel as it does on a GPU. It cannot run it."""

import os


def register():
    if not os.environ.get("SHIM_QUANTIZED"):
        return
    from sglang.srt.layers.quantization.compressed_tensors import compressed_tensors
    from sglang.srt.layers.quantization.compressed_tensors.schemes import (
        compressed_tensors_w8a8_fp8,
    )

    compressed_tensors.CompressedTensorsConfig._check_scheme_supported = lambda *_, **__: True
    compressed_tensors._is_cpu = compressed_tensors_w8a8_fp8._is_cpu = False
