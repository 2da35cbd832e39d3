"""Reads the public API from the source, without importing it or its frameworks."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import griffe
from cxxheaderparser.simple import ClassScope, parse_string

ROOT = Path(__file__).parents[1]
# Only the library can call these constructors, since they take one of its private objects.
MADE_BY_THE_LIBRARY = {"EngineUpdate", "Patch", "PlacedUpdate", "Profile", "StreamUpdate", "Update"}


@dataclass(frozen=True)
class Declaration:
    """One public C++ declaration. `scope` is the class or enum that holds it, if any."""

    header: str
    scope: str
    text: str
    position: int | None = None  # Of a field or an enumerator, whose order is part of the API.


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


def _function(function: Any) -> str:
    result = function.return_type.format() + " " if function.return_type else ""
    parameters = ", ".join(each.format() for each in function.parameters)
    before = "".join(f"{word} " for word in ("static", "virtual") if getattr(function, word, False))
    after = " const" * getattr(function, "const", False)
    after += " = 0" * getattr(function, "pure_virtual", False)
    after += " = delete" * function.deleted
    return f"{before}{result}{function.name.format()}({parameters}){after}"


def _class(header: str, found: ClassScope) -> Iterator[Declaration]:
    declared = found.class_decl
    name = declared.typename.segments[-1].format()
    bases = "".join(f" : {base.typename.format()}" for base in declared.bases)
    yield Declaration(header, "", declared.typename.format() + bases)
    for position, field in enumerate(each for each in found.fields if each.access == "public"):
        default = f" = {field.value.format()}" if field.value else ""
        text = f"{field.type.format()} {field.name}{default}"
        yield Declaration(header, name, text, position)
    for method in found.methods:
        if method.access == "public":
            yield Declaration(header, name, _function(method))


def cpp_declarations(root: Path = ROOT) -> Iterator[Declaration]:
    for path in sorted(root.glob("include/weightpulse/*.h")):
        header = path.name
        space = parse_string(path.read_text()).namespace.namespaces.get("weightpulse")
        if space is None:
            continue
        for alias in space.using_alias:
            text = f"using {alias.alias} = {alias.type.format()}"
            yield Declaration(header, "", text)
        for enum in space.enums:
            yield Declaration(header, "", enum.typename.format())
            for position, value in enumerate(enum.values):
                text = value.name + (f" = {value.value.format()}" if value.value else "")
                name = enum.typename.segments[-1].format()
                yield Declaration(header, name, text, position)
        for found in space.classes:
            yield from _class(header, found)
        for function in space.functions:
            yield Declaration(header, "", _function(function))
