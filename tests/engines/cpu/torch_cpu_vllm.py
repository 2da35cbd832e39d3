"""The entry point of a vLLM platform plug-in."""

import functools
import importlib
import os


def detect():
    return "torch_cpu_platform.Platform"


@functools.cache
def register():
    if os.environ.get("SHIM_UNEVEN_COLLECTIVES"):
        importlib.import_module("torch_cpu_collectives").register()
    if name := os.environ.get("SHIM_HOPPER"):
        getattr(importlib.import_module("torch_cpu_hopper"), name)()
    if os.environ.get("SHIM_QUANTIZED"):
        importlib.import_module("torch_cpu_quantized").register()
