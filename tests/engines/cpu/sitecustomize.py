"""Lets the engines import absent GPU packages. What is taken from them raises if it is called."""

import importlib.abc
import importlib.machinery
import sys
import types

IMPORTERS = ("sglang", "transformers.models.qwen")
ABSENT = {"sgl_kernel", "torchvision", "IPython", "soundfile"}
# SGLang's own module, which calls torchvision as soon as it is imported.
FOR_IMAGES = "sglang.srt.multimodal.exact_gpu_image_preprocess"


class Absent(type):
    def __getattr__(cls, name):
        return member(cls, name)

    def __call__(cls, *_, **__):
        raise NotImplementedError(f"{cls.__name__} is not installed")


class Module(types.ModuleType):
    def __getattr__(self, name):
        return member(self, name)


def member(owner, name):
    if name.startswith("__"):
        raise AttributeError(name)
    return Absent(f"{owner.__name__}.{name}", (), {})


class Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        """Only for plain `import` statements: transformers' own checks must find nothing."""
        if name.split(".")[0] not in ABSENT and name != FOR_IMAGES:
            return None
        frame = sys._getframe(1)
        while frame.f_globals["__name__"].startswith(("importlib._boot", "_frozen_importlib")):
            frame = frame.f_back
        if not frame.f_globals["__name__"].startswith(IMPORTERS):
            return None
        return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return Module(spec.name)

    def exec_module(self, module):
        pass


if sys.prefix.endswith("sglang"):
    sys.modules["vllm"] = None  # The environment borrows vLLM's dependencies, not vLLM.
sys.meta_path.insert(0, Finder())
