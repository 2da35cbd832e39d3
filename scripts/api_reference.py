"""Writes the API reference from the docstrings and the headers."""

import itertools
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import api

NOTE = "`make format` generates this page from {}. The [guide](guide.md) shows the calls in use.\n"


def signature(name: str, function: Any) -> str:
    parts = []
    for each in function.parameters:
        stars = {"variadic positional": "*", "variadic keyword": "**"}.get(each.kind.value, "")
        if each.kind.value == "keyword-only" and "*" not in parts:
            parts.append("*")
        if each.name != "self":
            default = "" if each.default is None or stars else f" = {each.default}"
            annotation = f": {each.annotation}" if each.annotation else ""
            parts.append(f"{stars}{each.name}{annotation}{default}")
    result = "" if str(function.returns) == "None" else f" -> {function.returns}"
    line = f"{name}({', '.join(parts)}){result}"
    if len(line) <= 100:
        return line
    return f"{name}(\n" + "".join(f"    {part},\n" for part in parts) + f"){result}"


def prose(found: Any) -> str:
    """A docstring, with its sections of arguments and attributes as lists."""
    blocks = []
    for section in found.docstring.parse("google", warnings=False) if found.docstring else ():
        if isinstance(section.value, str):
            blocks.append(section.value)
        else:
            items = (
                f"- `{each.name}`: {' '.join(each.description.split())}" for each in section.value
            )
            blocks.append("\n".join(items))
    return "".join(f"{block}\n\n" for block in blocks)


def python_entries() -> Iterator[str]:
    for path, found in api.python_objects():
        owner, _, name = path.rpartition(".")
        if found.is_module:
            yield f"## {path}\n\n{prose(found)}"
        elif found.is_class:
            yield f"### {name}\n\n"
            fields = [
                f"{each.name}: {each.annotation}"
                + (f" = {each.value}" if each.value and "dataclass" in found.labels else "")
                for each in found.members.values()
                if each.is_attribute and each.annotation and each.name[0] != "_"
                if "property" not in each.labels
            ]
            start = found.members.get("__init__")
            is_public = start and name not in api.MADE_BY_THE_LIBRARY
            if is_public and "dataclass" not in found.labels:
                fields.insert(0, signature(name, start))
            yield "```py\n" + "\n".join(fields) + "\n```\n\n" if fields else ""
            yield prose(found)
        elif name[0] == "_":
            continue
        elif found.is_function and found.parent.is_module:
            yield f"### {name}\n\n```py\n{signature(name, found)}\n```\n\n{prose(found)}"
        elif found.docstring:
            member = f"{owner.rpartition('.')[2]}.{name}"
            line = (
                signature(member, found) if found.is_function else f"{member}: {found.annotation}"
            )
            yield f"```py\n{line}\n```\n\n{prose(found)}"


def cpp_entries() -> Iterator[str]:
    for header, declarations in itertools.groupby(api.cpp_declarations(), lambda each: each.header):
        lines = []
        for each in declarations:
            if each.comment.startswith("For the library's own use"):
                continue
            indent = "  " if each.scope else ""
            lines += [] if each.scope else [""]
            lines += textwrap.wrap(
                each.comment, 100, initial_indent=f"{indent}// ", subsequent_indent=f"{indent}// "
            )
            lines += textwrap.wrap(
                each.text, 100, initial_indent=indent, subsequent_indent=indent + "    "
            )
        body = "\n".join(lines).strip()
        yield f"## [{header}](../include/weightpulse/{header})\n\n```c++\n{body}\n```\n\n"


def pages() -> dict[Path, str]:
    python = f"# Python API\n\n{NOTE.format('the docstrings')}"
    python += "`**options` are `sign_key`, `trust`, `secret`, `stream_id` and `threads`, unless a\n"
    python += "docstring says otherwise. See [security](security.md).\n\n"
    cpp = f"# C++ API\n\n{NOTE.format('the headers')}"
    cpp += (
        "Include `<weightpulse/weightpulse.h>`. Everything is in the namespace `weightpulse`.\n\n"
    )
    return {
        api.ROOT / "docs/api-python.md": (python + "".join(python_entries())).rstrip() + "\n",
        api.ROOT / "docs/api-cpp.md": (cpp + "".join(cpp_entries())).rstrip() + "\n",
    }


if __name__ == "__main__":
    for page, content in pages().items():
        page.write_text(content)
