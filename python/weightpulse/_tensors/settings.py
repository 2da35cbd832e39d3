"""A publisher's settings, which hold for all of its steps."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from weightpulse import _core
from weightpulse._tensors.borrowed import Transform

Peft = Literal["merged", "adapter"]


@dataclass(frozen=True, eq=False)
class Settings:
    """The keywords of a Publisher that shape its tensors, and what its stream already holds.

    Attributes:
        found: The stream's tensors by name, when the publisher started.
        sends_files: A model's config files travel with its tensors.
        in_ranks: Every rank passes each step, and sends its own share.
    """

    cast: _core.Cast
    transform: Transform | None = None
    peft: Peft | None = None
    recipe: _core.Recipe | None = None
    files: Path | None = None
    found: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    sends_files: bool = False
    in_ranks: bool = False
