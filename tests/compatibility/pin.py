"""Describes what a release promises to programs.

`python pin.py CHECKOUT > released.json`, with that checkout's build installed, records a release.
"""

import base64
import json
import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np

import api
import weightpulse as wp

CLI = Path(sys.executable).with_name("weightpulse")
OLD = {"w": np.arange(64, dtype=np.float32)}
NEW = {"w": np.where(OLD["w"] == 5, np.float32(-1), OLD["w"])}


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


def cpp_declarations(root):
    def place(each):
        return each.scope if each.position is None else f"{each.scope}[{each.position}]"

    return [f"{each.header}: {place(each)}: {each.text}" for each in api.cpp_declarations(root)]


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
    return {
        "python": python_names(root),
        "c++": cpp_declarations(root),
        "commands": commands(),
        "pickled patch": base64.b64encode(pickle.dumps(wp.diff(OLD, NEW))).decode(),
    }


if __name__ == "__main__":
    text = json.dumps(release(Path(sys.argv[1])), indent=1)
    print(re.sub(r"\n {3,}|\n  (?=[]}])", "", text))
