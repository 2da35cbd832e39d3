"""The order of names in which layer 9 precedes layer 10."""

import re


def natural_key(name: str) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)]
