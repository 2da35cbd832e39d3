"""The Python objects that make up a module: how to find them, copy them and put them back.

An engine keeps tensors in parameters, plain attributes, kernel objects and closures. A path is
the list of keys that leads from a module to one of them, and it fits any copy of that module.
"""

import collections
import contextlib
import enum
import functools
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

Path = tuple[Any, ...]
ATTRIBUTES = "."
_DICTS = (dict, collections.OrderedDict, collections.defaultdict)
_LEAVES = frozenset({str, int, bool, type(None), torch.dtype, torch.device})


def is_tensor(value: object) -> bool:
    return issubclass(type(value), torch.Tensor)


def _is_module(value: object) -> bool:
    return issubclass(type(value), torch.nn.Module)


def _cells(function: types.FunctionType) -> Iterator[tuple[int, Any]]:
    for number, cell in enumerate(function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # The cell is empty.
            yield number, cell.cell_contents


def at(value: Any, path: Path) -> Any:
    """Return what `path` leads to, or None."""
    try:
        for key in path:
            if type(value) is types.FunctionType:
                value = (value.__closure__ or ())[key].cell_contents
            elif type(value) is functools.partial:
                value = getattr(value, key)
            elif is_tensor(value) and key is not ATTRIBUTES:
                return None
            else:
                value = vars(value) if key is ATTRIBUTES else value[key]
    except (AttributeError, LookupError, TypeError, ValueError):
        return None
    return value


def numbers_in(parts: Iterable[tuple[Path, Any]]) -> dict[Path, float]:
    """The attributes of `parts` that are Python numbers or flags."""
    return {
        (*path, name): value
        for path, part in parts
        if path[-1:] == (ATTRIBUTES,)
        for name, value in part.items()
        if type(value) in (bool, int, float)
    }


def spelt(path: Path) -> str:
    return ".".join(
        str(key) for key in path if key not in (".", "_parameters", "_buffers", "_modules")
    )


class Parts:
    """Finds the parts of the modules in one tree.

    Instances of classes from `packages` are parts. All other objects, such as configs and process
    groups, are shared by every copy of the tree. With no `packages`, the parts are those of the
    root's package, and any object that holds a tensor.
    """

    def __init__(self, root: torch.nn.Module, packages: Iterable[str]) -> None:
        self._takes_holders = not (packages := tuple(packages))
        self._packages = (*(packages or [type(root).__module__.partition(".")[0]]), "types")
        self._tree = set(map(id, root.modules()))

    def under(self, module: torch.nn.Module, is_deep: bool = False) -> Iterator[tuple[Path, Any]]:
        """Yield the parts of `module`, and with `is_deep` those of its submodules too."""
        inside = set(map(id, module.modules())) if is_deep else {id(module)}
        seen: set[int] = set()
        work: collections.deque[tuple[Path, Any]] = collections.deque([((), module)])
        while work:
            path, value = work.popleft()
            if id(value) in self._tree and id(value) not in inside:
                continue
            yield path, value
            if id(value) not in seen:
                seen.add(id(value))
                work.extend(
                    ((*path, key), child)
                    for key, child in self._children(value)
                    if type(child) not in _LEAVES
                )

    def tensors(self, module: torch.nn.Module, is_deep: bool = False) -> dict[Path, torch.Tensor]:
        return {path: each for path, each in self.under(module, is_deep) if is_tensor(each)}

    def copy(
        self, root: Any, copy_tensor: Callable[[torch.Tensor], torch.Tensor]
    ) -> dict[int, Any]:
        """Copy `root` and all its parts. Return the copy of each part, by the part's id."""
        copies: dict[int, Any] = {}
        unfilled: list[tuple[Any, Any]] = []

        def copied(value: Any) -> Any:
            kind = type(value)
            if kind in _LEAVES:
                return value
            if kind is types.MethodType:
                return types.MethodType(value.__func__, copied(value.__self__))
            if kind is weakref.ref and _is_module(value()):
                return weakref.ref(copied(value()))
            if kind is functools.partial:
                return functools.partial(
                    copied(value.func),
                    *copied(value.args),
                    **{name: copied(each) for name, each in value.keywords.items()},
                )
            if kind is tuple or (issubclass(kind, tuple) and hasattr(kind, "_fields")):
                return tuple.__new__(kind, map(copied, value))
            if id(value) not in copies:
                shell = copy_tensor(value) if is_tensor(value) else self._shell(value)
                copies[id(value)] = shell
                if shell is not value:
                    unfilled.append((value, shell))
            return copies[id(value)]

        copied(root)
        while unfilled:
            value, shell = unfilled.pop()
            if type(value) is types.FunctionType:
                for number, content in _cells(value):
                    shell.__closure__[number].cell_contents = copied(content)
            if type(value) in (list, set):
                (shell.extend if type(value) is list else shell.update)(map(copied, value))
            else:
                table, into = (
                    (value, shell) if type(value) in _DICTS else (vars(value), vars(shell))
                )
                into.update({key: copied(each) for key, each in table.items()})
        return copies

    def _is_own(self, value: object) -> bool:
        kind = type(value)
        return _is_module(value) or (
            kind.__dictoffset__ != 0
            and not issubclass(kind, (type, enum.Enum, types.ModuleType))
            and (
                kind.__module__.startswith(self._packages)
                or (self._takes_holders and any(map(is_tensor, vars(value).values())))
            )
            and not hasattr(kind, "__del__")
        )

    def _children(self, value: Any) -> Iterable[tuple[Any, Any]]:
        kind = type(value)
        if kind in _DICTS:
            return list(value.items())
        if kind is list or issubclass(kind, tuple):
            return enumerate(value)
        if kind is types.FunctionType:
            return _cells(value)
        if kind is functools.partial:
            return ("args", value.args), ("keywords", value.keywords)
        return [(ATTRIBUTES, vars(value))] if is_tensor(value) or self._is_own(value) else ()

    def _shell(self, value: Any) -> Any:
        """An empty object of the same kind, or `value` itself if it is shared."""
        kind = type(value)
        if kind is collections.defaultdict:
            return kind(value.default_factory)
        if kind in (*_DICTS, list, set):
            return kind()
        if kind is types.FunctionType and value.__closure__:
            cells = tuple(types.CellType() for _ in value.__closure__)
            shell = kind(
                value.__code__, value.__globals__, value.__name__, value.__defaults__, cells
            )
            shell.__kwdefaults__ = value.__kwdefaults__
            return shell
        if kind is types.SimpleNamespace:
            return kind()
        if self._is_own(value):
            with contextlib.suppress(TypeError):  # The class is built on one that is written in C.
                return object.__new__(kind)
        return value


class Backup:
    """Remembers what some parts hold, so as to restore them."""

    def __init__(self, parts: Iterable[Any]) -> None:
        unique = {id(each): each for each in parts}.values()
        self._containers = [(c, c.copy()) for c in unique if type(c) in (*_DICTS, list, set)]
        self._tensors = [(each, each.data) for each in unique if is_tensor(each)]

    def restore(self) -> None:
        for container, before in self._containers:
            container.clear()
            (container.extend if type(container) is list else container.update)(before)
        for tensor, data in self._tensors:
            rebind(tensor, data)


def rebind(tensor: torch.Tensor, data: torch.Tensor) -> None:
    """As `tensor.data = data`, which cannot move a tensor to or from the meta device."""
    torch._C._swap_tensor_impl(tensor, data.data)
