"""Checks and swaps the private names of a framework."""

import contextlib
import functools
import inspect
import pkgutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any


def require(needed: Mapping[str, Sequence[str]]) -> None:
    """Raise ImportError unless each "module" or "module:Class" has the names listed for it."""
    for place, names in needed.items():
        try:
            owner = pkgutil.resolve_name(place)
            lacking = [f"{place}.{name}" for name in names if not _has(owner, name)]
        except (AttributeError, ImportError) as error:
            raise ImportError(f"weightpulse needs {place}: {error}") from error
        if lacking:
            raise ImportError(f"weightpulse needs {lacking[0]}, which the installed version lacks")


def _has(owner: Any, name: str) -> bool:
    """Whether `owner` has the attribute. One that a class's constructor sets counts too."""
    if hasattr(owner, name):
        return True
    constructor = getattr(inspect.unwrap(owner.__init__), "__code__", None)
    return constructor is not None and name in (*constructor.co_names, *constructor.co_consts)


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """From now on, calls of the attribute go to `around`, with the stock function in front."""
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def wrapped(*arguments: Any, **keywords: Any) -> Any:
        return around(stock, *arguments, **keywords)

    setattr(owner, name, wrapped)


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: object) -> Iterator[None]:
    """Give an attribute another value for the length of the block."""
    stock = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, stock)
