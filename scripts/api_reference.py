"""Writes the Python API reference from the docstrings."""

from collections.abc import Iterator
from typing import Any

import api

PATH = api.ROOT / "docs/api-python.md"
HEAD = """# Python API

`make format` generates this page from the docstrings. The [guide](guide.md) shows the calls in use.
`**options` are `sign_key`, `trust`, `secret`, `stream_id` and `threads`, unless a
docstring says otherwise. See [security](security.md).

"""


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


def page() -> str:
    return (HEAD + "".join(python_entries())).rstrip() + "\n"


if __name__ == "__main__":
    PATH.write_text(page())
