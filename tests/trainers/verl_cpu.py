"""A platform plug-in that lets verl take a CPU for an accelerator. Ray's GPUs are only counted."""

import sys

import torch
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.plugin.platform.platform_manager import PlatformRegistry

sys.modules["trl"] = None  # The environment borrows a TRL that is too new for verl.


class Device:
    """torch.cpu, with the figures and caches that it lacks."""

    def __getattr__(self, name):
        return getattr(torch.cpu, name)

    def get_device_name(self):
        return "CPU"

    def mem_get_info(self):
        return 0, 0

    def nothing(self):
        return 0

    memory_allocated = memory_reserved = max_memory_allocated = max_memory_reserved = nothing
    empty_cache = ipc_collect = nothing


@PlatformRegistry.register(platform="cpu")
class Platform(PlatformCUDA):
    device_name, device_module = "cpu", Device()

    def is_available(self):
        return True

    def current_device(self):
        return "cpu"

    def communication_backend_name(self):
        return "gloo"

    def is_ipc_supported(self):
        return False

    def set_allocator_settings(self, settings):
        pass
