"""Somewhere to put tensors: a real GPU if there is one, and otherwise the stand-in for it."""

import contextlib
import ctypes
import functools
import os
from pathlib import Path
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from weightpulse._devices import handles

STAND_IN = Path(__file__).parents[2] / "build/release/tests/libweightpulse_stand_in.so"
HAS_GPU = torch.cuda.is_available()
BACKEND = "cuda" if HAS_GPU else "stand-in"
KINDS = [BACKEND, "portable"]

_Work = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_DLPACK_CUDA = 2


class Counters(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_int64)
        for name in (
            "to_gpu",
            "to_host",
            "held",
            "peak",
            "pinned",
            "allocations",
            "failing",
            "most_held",
        )
    ]


@functools.cache
def _library():
    library = ctypes.CDLL(STAND_IN)
    library.stand_in_counters.restype = ctypes.POINTER(Counters)
    library.stand_in_calls.restype = ctypes.POINTER(ctypes.c_int64)
    library.stand_in_allocate.restype = ctypes.c_void_p
    library.stand_in_allocate.argtypes = [ctypes.c_int, ctypes.c_size_t]
    library.stand_in_enqueue.argtypes = [ctypes.c_int, ctypes.c_void_p, _Work, ctypes.c_void_p]
    library.stand_in_synchronize.argtypes = [ctypes.c_int, ctypes.c_void_p]
    return library


class Device:
    def __init__(self, kind):
        self.kind = kind

    def put(self, tensor):
        return tensor.to("cpu" if self.kind == "host" else "cuda", copy=True)

    def on(self, weights):
        return {name: self.put(tensor) for name, tensor in weights.items()}

    def adopt(self, module):
        for tensor in [*module.parameters(), *module.buffers()]:
            tensor.data = self.put(tensor.data)
        return module

    @contextlib.contextmanager
    def late_on_another_stream(self, work):
        """Within this, the current stream is a new one, and `work` is on it but has not run."""
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**9)
            work()
            yield


class _Pretended(Device):
    """Its tensors are CPU tensors that deny it. They are all on the stand-in's second GPU."""

    GPU = 1

    def __init__(self, kind):
        super().__init__(kind)
        self._storages, self._stream = {}, 0

    @property
    def counters(self):
        return _library().stand_in_counters().contents

    @property
    def waits(self):
        """How often this thread has waited for the stand-in."""
        return _library().stand_in_calls()[0]

    def holds(self, tensor):
        return (
            type(tensor) in (torch.Tensor, torch.nn.Parameter)
            and tensor.layout == torch.strided
            and tensor.untyped_storage().data_ptr() in self._storages
        )

    def put(self, tensor):
        if self.kind == "portable" or not tensor.numel():
            far = tensor.clone()
        else:
            address = _library().stand_in_allocate(self.GPU, tensor.nbytes)
            memory = (ctypes.c_char * tensor.nbytes).from_address(address)
            far = torch.frombuffer(memory, dtype=tensor.dtype).view(tensor.shape)
        if far.numel():
            self._storages[far.data_ptr()] = far.untyped_storage()
        return far.copy_(tensor)

    def enqueue(self, work):
        """Return what must be kept until it has run."""
        callback = _Work(lambda _: work())
        _library().stand_in_enqueue(self.GPU, self._stream, callback, None)
        return callback

    def wait_for(self, _device):
        _library().stand_in_synchronize(self.GPU, self._stream)
        return self._stream

    def to_dlpack(self, tensor):
        capsule = torch.utils.dlpack.to_dlpack(tensor)
        pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
            ("PyCapsule_GetPointer", ctypes.pythonapi)
        )
        device = (ctypes.c_int32 * 2).from_address(pointer_of(capsule, b"dltensor") + 8)
        device[:] = _DLPACK_CUDA, self.GPU
        return capsule

    @contextlib.contextmanager
    def late_on_another_stream(self, work):
        with mock.patch.object(self, "_stream", 0x5EED):
            _kept = self.enqueue(work)
            yield


class _RunsOnTheStandIn(TorchDispatchMode):
    """Only torch's operations may touch the stand-in's memory, as only they may a GPU's."""

    def __init__(self, device):
        super().__init__()
        self._device = device

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        call = functools.partial(func, *args, **(kwargs or {}))
        if func.is_view or not any(map(self._device.holds, tree_leaves((args, kwargs)))):
            return call()
        outcome = []

        def work():
            try:
                outcome.append(call())
            except Exception as error:
                outcome.append(error)

        _kept = self._device.enqueue(work)
        self._device.wait_for(None)
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        return outcome[0]


@contextlib.contextmanager
def device_of(kind):
    """`kind` is one of KINDS, or "host"."""
    with contextlib.ExitStack() as stack:

        def patch(owner, name, value):
            stack.enter_context(mock.patch.object(owner, name, value, create=True))

        device = Device(kind) if HAS_GPU or kind == "host" else _Pretended(kind)
        if kind == "portable":
            patch(handles, "has_backend", lambda _: False)
        if isinstance(device, _Pretended):
            is_cpu = torch.Tensor.is_cpu.__get__
            patch(torch.Tensor, "is_cpu", property(lambda t: is_cpu(t) and not device.holds(t)))
            patch(torch.Tensor, "is_cuda", property(device.holds))
            patch(handles, "to_dlpack", device.to_dlpack)
        if kind == "stand-in":
            plugin = os.environ.get("WEIGHTPULSE_CUDA", str(STAND_IN))
            stack.enter_context(mock.patch.dict(os.environ, WEIGHTPULSE_CUDA=plugin))
            patch(handles, "wait_for", device.wait_for)
            stack.enter_context(_RunsOnTheStandIn(device))
        yield device
