"""Reads the public Python API from the source, without importing it or its frameworks."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe

ROOT = Path(__file__).parents[1]
# Only the library can call these constructors, since they take one of its private objects.
MADE_BY_THE_LIBRARY = {"EngineUpdate", "Patch", "PlacedUpdate", "Profile", "StreamUpdate", "Update"}


def python_objects(root: Path = ROOT) -> Iterator[tuple[str, Any]]:
    """Yield each public module, class, function and attribute, under the name that users write."""

    def walk(path: str, found: Any) -> Iterator[tuple[str, Any]]:
        yield path, found
        if found.is_class:
            for name, member in found.all_members.items():
                if not name.startswith("_") or (name.endswith("__") and name != "__del__"):
                    yield from walk(f"{path}.{name}", member)

    package = griffe.load("weightpulse", search_paths=[root / "python"], allow_inspection=False)
    adapters = [each for name, each in sorted(package.modules.items()) if name[0] != "_"]
    for module in [package, *adapters]:
        yield module.path, module
        for name in map(str, module.exports or ()):
            yield from walk(f"{module.path}.{name}", module[name])
