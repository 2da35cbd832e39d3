"""Lets Megatron run on a CPU. Import this before Megatron Bridge."""

import contextlib
import importlib.abc
import importlib.machinery
import sys
import types
from unittest import mock

import torch
import torch._dynamo  # It must not find the Triton below.
import torch.distributed as dist
from megatron.core.distributed import DistributedDataParallel  # noqa: F401
from megatron.core.models.gpt import gpt_layer_specs  # noqa: F401
from megatron.core.optimizer import get_megatron_optimizer  # noqa: F401
from megatron.core.tensor_parallel.random import CudaRNGStatesTracker
from megatron.core.transformer.moe import moe_utils


class Absent(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Lets Bridge import the packages that need a GPU. Core has already found them missing."""

    NAMES = ("transformer_engine", "modelopt", "nvidia_resiliency_ext", "triton")

    class Module(types.ModuleType):
        def __call__(self, *arguments, **_):
            return self

        def __getattr__(self, name):
            if name.startswith("__"):
                raise AttributeError(name)
            return type(name, (), {}) if name[0].isupper() else type(self)(name)

    def find_spec(self, name, *_):
        is_absent = name.split(".")[0] in self.NAMES
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if is_absent else None

    def create_module(self, spec):
        return self.Module(spec.name)

    def exec_module(self, module):
        pass


sys.meta_path.append(Absent())


class OnTheHost(torch.overrides.TorchFunctionMode):
    """Megatron names the device "cuda" for its masks and flags, and asks for types of that name."""

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function is torch.Tensor.type and len(arguments) == 1 and not keywords:
            return function(*arguments).replace("torch.", "torch.cuda.")
        keywords = {name: each for name, each in (keywords or {}).items() if name != "pin_memory"}
        if "cuda" in str(keywords.get("device")):
            keywords["device"] = "cpu"
        return function(*arguments, **keywords)


def scatter_copies(output, pieces, *arguments, scatter=dist.scatter, **options):
    """Bridge scatters strided views, which gloo misreads."""
    return scatter(output, pieces and [each.contiguous() for each in pieces], *arguments, **options)


@contextlib.contextmanager
def without_a_gpu():
    with (
        mock.patch("torch.Tensor.cuda", lambda tensor, *_, **__: tensor),
        mock.patch("torch.cuda.Stream"),
        mock.patch("torch.cuda.current_stream"),
        mock.patch("torch.cuda.current_device", return_value="cpu"),
        mock.patch("torch.distributed.scatter", scatter_copies),
        mock.patch.object(moe_utils, "te_general_gemm", None, create=True),
        mock.patch.object(CudaRNGStatesTracker, "fork", return_value=contextlib.nullcontext()),
    ):
        yield
