"""The entry point of a vLLM platform plug-in."""


def detect():
    return "torch_cpu_platform.Platform"
