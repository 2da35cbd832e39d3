"""Describes what a release promises to programs.

`python pin.py CHECKOUT > released.json`, with that checkout's build installed, records a release.
"""

import json
import re
import subprocess
import sys
from pathlib import Path

import api

CLI = Path(sys.executable).with_name("weightpulse")


def python_names(root):
    """Maps each name to its parameters, which are a name, a kind and any default."""
    names = {}
    for path, found in api.python_objects(root):
        *_, owner, last = f".{path}".split(".")
        if last == "__init__" and owner in api.MADE_BY_THE_LIBRARY:
            continue
        parameters = found.parameters if found.is_function else ()
        names[path] = [
            [each.name, each.kind.value, None if each.default is None else str(each.default)]
            for each in parameters
        ]
        if found.is_class:
            names |= {f"{path}({base})": [] for base in found.bases}
    return names


def commands():
    """Maps each command to its usage line and its flags, which end in = if they take a value."""

    def help_of(*command):
        return subprocess.check_output([CLI, *command, "--help"], text=True)

    found = {}
    for name in re.findall(r"^  (\w+)  ", help_of().partition("Subcommands:")[2], re.MULTILINE):
        text = help_of(name)
        flags = re.findall(r"^  (-\S+)( [A-Z\[]\S*)?(.*REQUIRED)?", text, re.MULTILINE)
        found[name] = {
            "usage": re.search(r"Usage: (.*)", text)[1],
            "flags": [
                flag + "=" * bool(value) for names, value, _ in flags for flag in names.split(",")
            ],
            "required": [names for names, _, required in flags if required],
        }
    return found


def release(root):
    return {"python": python_names(root), "commands": commands()}


if __name__ == "__main__":
    text = json.dumps(release(Path(sys.argv[1])), indent=1)
    print(re.sub(r"\n {3,}|\n  (?=[]}])", "", text))
