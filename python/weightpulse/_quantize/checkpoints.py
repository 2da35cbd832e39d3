"""Reads the safetensors files of a Hugging Face folder, for torch."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import safetensors
import torch

from weightpulse._errors import CorruptData, InvalidArgument, NotFound
from weightpulse._tensors.decoded import torch_dtype_and_shape
from weightpulse._tensors.placements import Shape
from weightpulse._tracing.views import Tensors

Entry = TypeVar("Entry")


class Stored(NamedTuple):
    dtype: torch.dtype
    shape: Shape


def read_json(path: Path) -> dict[str, Any]:
    try:
        fields = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise NotFound(f"{path} does not exist") from None
    except (OSError, ValueError) as error:
        raise InvalidArgument(f"{path} cannot be read as JSON: {error}") from None
    if not isinstance(fields, dict):
        raise InvalidArgument(f"{path} is not a JSON object")
    return fields


def list_tensors(folder: Path) -> dict[str, Stored]:
    """List the tensors from the files' headers. The result is empty if there are no weights."""

    def describe(file: Any, name: str) -> Stored:
        entry = file.get_slice(name)
        info = {"dtype": entry.get_dtype(), "shape": tuple(entry.get_shape())}
        return Stored(*torch_dtype_and_shape(info))

    return _read(_files_in(folder), describe)


def map_tensors(path: Path) -> Tensors:
    """Return the tensors of a folder or of a single file."""
    files = _files_in(path) if path.is_dir() else [path]
    if not files:
        raise NotFound(f"{path} has no model.safetensors, and no index of shards")
    return _read(files, lambda file, name: file.get_tensor(name))


def _files_in(folder: Path) -> list[Path]:
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists():
        return [single]
    shards = read_json(index).get("weight_map") if index.exists() else {}
    if not isinstance(shards, dict):
        raise CorruptData(f"{index} has no weight_map")
    return [folder / name for name in sorted(set(map(str, shards.values())))]


def _read(files: list[Path], get: Callable[[Any, str], Entry]) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    for path in files:
        if not path.exists():
            raise NotFound(f"{path} does not exist")
        try:
            with safetensors.safe_open(path, "pt") as file:
                entries |= {name: get(file, name) for name in file.keys()}  # noqa: SIM118
        except safetensors.SafetensorError as error:
            raise CorruptData(f"{path} cannot be read: {error}") from None
    return entries
