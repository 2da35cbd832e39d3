"""The run's record: one line of JSON for each event, which any process may append."""

import json
import time
from pathlib import Path
from typing import Any

Event = dict[str, Any]


class Journal:
    def __init__(self, folder: Path) -> None:
        self._path = folder / "events.jsonl"
        self._path.touch()

    def write(self, kind: str, **fields: Any) -> None:
        with self._path.open("a") as file:
            file.write(json.dumps({"kind": kind, "time": time.time(), **fields}) + "\n")

    def read(self, kind: str) -> list[Event]:
        # The text after the last line end is still being written.
        *lines, _ = self._path.read_text().split("\n")
        return [event for event in map(json.loads, lines) if event["kind"] == kind]
