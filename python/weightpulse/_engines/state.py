"""The Python side of a module tree, which a loader may change and we may have to put back."""

from collections.abc import Iterator
from typing import Any

import torch


def tensor_tables(module: torch.nn.Module) -> list[dict[str, Any]]:
    """Every dictionary in which the tree may keep a tensor."""
    return [
        table
        for each in module.modules()
        for table in (each._parameters, each._buffers, vars(each))
    ]


def tensors_in(tables: list[dict[str, Any]]) -> Iterator[torch.Tensor]:
    return (each for table in tables for each in table.values() if isinstance(each, torch.Tensor))


class Snapshot:
    """Which objects the attributes of the modules and of their tensors name."""

    def __init__(self, module: torch.nn.Module) -> None:
        tables = tensor_tables(module)
        tables += [vars(tensor) for tensor in tensors_in(tables)]
        self._tables = [(table, dict(table)) for table in tables]

    def restore(self) -> list[torch.Tensor]:
        """Return the tensors that had been put there since."""
        added = [
            each
            for table, before in self._tables
            for name, each in table.items()
            if isinstance(each, torch.Tensor) and each is not before.get(name)
        ]
        for table, before in self._tables:
            table.clear()
            table.update(before)
        return added
