"""The entry point of a vLLM platform plug-in."""

import importlib
import os


def detect():
    return "torch_cpu_platform.Platform"


def register_quantized():
    if os.environ.get("SHIM_QUANTIZED"):
        importlib.import_module("torch_cpu_quantized").register()
