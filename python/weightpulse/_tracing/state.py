"""The memory behind a module's tensors, which captured graphs go on reading."""

import contextlib
from collections.abc import Iterable, Iterator

import torch

from weightpulse._errors import UnsupportedFormat
from weightpulse._hooks import torch as _checked  # noqa: F401


def storage_of(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def storages_of(tensors: Iterable[torch.Tensor]) -> set[int]:
    return {storage_of(each) for each in tensors if each.numel()}


class CapturedTensors:
    """The attributes that hold a model's tensors, whose memory a captured graph goes on reading."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._slots = [
            (f"{path}.{name}".lstrip("."), table, name)
            for path, layer in module.named_modules()
            for table in (layer._parameters, layer._buffers, vars(layer))
            for name, value in table.items()
            if _held_by(value) and value is not layer._parameters and value is not layer._buffers
        ]

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """Where the block gives an attribute new memory, move the new elements into the old."""
        before = [
            (path, table, name, [each.data for each in _held_by(table.get(name))])
            for path, table, name in self._slots
        ]
        yield
        for path, table, name, old in before:
            new = _held_by(table.get(name))
            if old and list(map(_layout, new)) != list(map(_layout, old)):
                raise UnsupportedFormat(
                    f'loading gave "{path}" another layout, which captured graphs would not see; '
                    "start the engine without them, or restart it from a synced folder"
                )
            for memory, tensor in zip(old, new, strict=False):
                if memory.data_ptr() != tensor.data_ptr():
                    tensor.data = memory.copy_(tensor.data)


def _held_by(value: object) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value] if value.numel() else []
    if isinstance(value, dict):
        value = list(value.values())
    if not isinstance(value, (list, tuple)):
        return []
    return [each for each in value if isinstance(each, torch.Tensor) and each.numel()]


def _layout(tensor: torch.Tensor) -> object:
    return tensor.dtype, tensor.device, tensor.shape, tensor.stride()
