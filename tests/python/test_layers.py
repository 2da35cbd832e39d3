"""The package's imports run only downwards, as CMake makes the library's."""

import ast
import importlib
import types

import pytest

from support.programs import ROOT
from weightpulse._hooks.check import require

PACKAGE = ROOT / "python/weightpulse"
ADAPTERS = "fsspec keras megatron rllib sglang transformers verl vllm"
# A package may import itself and those of earlier layers.
LAYERS = [
    *("_core _errors _hooks", "_devices", "_tensors", "_tracing", "_modules"),
    *("_engines _subscribe", "_publish", "_api", "torch", "_servers"),
    *(ADAPTERS, "slime trl", "__init__"),
]
LAYER_OF = {name: number for number, names in enumerate(LAYERS) for name in names.split()}
TREES = {path.relative_to(PACKAGE): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}


def nodes_of(kinds):
    return [
        (p, node) for p, tree in TREES.items() for node in ast.walk(tree) if isinstance(node, kinds)
    ]


def imports():
    """Yield each file with the full names that it imports, also within functions."""
    for path, node in nodes_of((ast.Import, ast.ImportFrom)):
        prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
        yield from ((path, prefix + each.name) for each in node.names)


def test_imports_run_only_downwards():
    pairs = {
        (path.parts[0].removesuffix(".py"), name.split(".")[1])
        for path, name in imports()
        if name.startswith("weightpulse.")
    }
    assert ("_publish", "_modules") in pairs
    assert {(a, b) for a, b in pairs if a != b and LAYER_OF[a] <= LAYER_OF[b]} == set()


def test_the_product_neither_mocks_nor_walks_the_stack():
    assert [name for _, name in imports() if name.startswith("unittest")] == []
    walkers = {"_getframe", "currentframe", "f_back", "f_locals", "walk_stack"}
    assert [path for path, node in nodes_of(ast.Attribute) if node.attr in walkers] == []


def is_private(name):
    return isinstance(name, str) and name.isidentifier() and name[0] == "_" and name[1:2].islower()


def test_every_private_name_of_a_framework_is_listed():
    strings = [(p, node.value) for p, node in nodes_of(ast.Constant) if is_private(node.value)]
    listed = {name for path, name in strings if path.parts[0] == "_hooks"}
    attributes = nodes_of(ast.Attribute)
    own = {node.attr for _, node in attributes if isinstance(node.ctx, ast.Store)}
    own |= {node.name for _, node in nodes_of((ast.FunctionDef, ast.AsyncFunctionDef))}
    own |= {node.id for _, node in nodes_of(ast.Name) if isinstance(node.ctx, ast.Store)}
    used = {node.attr for _, node in attributes} | {name for _, name in strings}
    foreign = {name for name in used - own if is_private(name) and "weightpulse" not in name}
    assert "_buffers" in foreign
    assert foreign - listed == {"_exit", "_replace"}  # The standard library has both.


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["torch", "transformers", "peft"])
def test_the_installed_frameworks_have_their_names(framework):
    assert importlib.import_module(f"weightpulse._hooks.{framework}").NEEDED


def test_a_missing_name_is_an_import_error_that_names_it():
    require({"threading:Thread": ["_target"], "types": [types.SimpleNamespace.__name__]})
    with pytest.raises(ImportError, match=r"threading:Thread\._gone"):
        require({"threading:Thread": ["_target", "_gone"]})
    with pytest.raises(ImportError, match="threading:Gone"):
        require({"threading:Gone": []})
