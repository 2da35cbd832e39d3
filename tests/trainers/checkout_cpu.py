"""Lets a checkout of slime or miles run on a CPU."""

import contextlib
import importlib
import runpy
import sys
from argparse import Namespace
from unittest import mock

from support.programs import ROOT

PATCHES = contextlib.ExitStack()


def install(framework):
    sys.modules["tensorflow"] = None  # TensorBoard would import it, which is slow.
    prepare_sglang()
    prepare_megatron(framework)


def prepare_sglang():
    """They import SGLang for its arguments. The server is another process, of another release."""
    import ray  # noqa: F401
    import torch._dynamo  # noqa: F401
    import transformers.models.auto.image_processing_auto as images

    runpy.run_path(ROOT / "tests/engines/cpu/sitecustomize.py")["ABSENT"].remove("IPython")
    sys.modules["transformers"].AutoImageProcessor = images.AutoImageProcessor = mock.Mock()


def give_slime_an_accelerator():
    from slime.utils import accelerator

    class Host(accelerator.CUDAAccelerator):
        communication_backend_name = "gloo"

        def is_available(self):
            return True

        def current_device(self):
            return "cpu"

        def device_name(self, index=None):
            return "cpu"

        def set_allocator_expandable_segments(self):
            return False

    accelerator.set_accelerator(Host())


def prepare_megatron(framework):
    import megatron.training.training
    import numpy as np
    import sglang.srt.server_args  # noqa: F401
    import torch

    from trainers.megatron_cpu import OnTheHost, without_a_gpu

    PATCHES.enter_context(without_a_gpu())
    replies = {
        **dict.fromkeys(["synchronize", "empty_cache", "ipc_collect"]),
        **dict.fromkeys(["memory_allocated", "memory_reserved", "max_memory_allocated"], 0),
        "mem_get_info": (1 << 36, 1 << 36),
        "get_device_properties": Namespace(major=9, minor=0),
        "get_device_name": "cpu",
    }
    for name, reply in replies.items():
        setattr(torch.cuda, name, lambda *_, reply=reply, **__: reply)
    torch.cuda.set_device = lambda _: PATCHES.enter_context(OnTheHost())
    megatron.core.tensor_parallel.model_parallel_cuda_manual_seed = lambda *_, **__: None
    if framework == "slime":
        give_slime_an_accelerator()
        # slime asserts that it has NumPy 1.
        initialize = importlib.import_module("slime.backends.megatron_utils.initialize")
        initialize.np = Namespace(__version__="1.", random=np.random)
    else:
        # This updater, which the job does not choose, needs miles's own fork of SGLang.
        updaters = "miles.backends.megatron_utils.update_weight.update_weight_from_distributed"
        sys.modules[f"{updaters}.p2p"] = mock.Mock()
        # miles loads a Hugging Face checkpoint only if Bridge has also built the model.
        from megatron.bridge.models.conversion import AutoMapping

        AutoMapping.register_module_type("LinearCrossEntropyModule", "column")
        checkpoint = importlib.import_module("miles.backends.megatron_utils.checkpoint")
        load = checkpoint._load_checkpoint_hf
        checkpoint._load_checkpoint_hf = lambda args, **others: load(
            args=Namespace(**vars(args) | {"megatron_to_hf_mode": "bridge"}), **others
        )
