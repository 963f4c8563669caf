"""Each metric in words that need no background."""

import tomllib
from pathlib import Path
from typing import NamedTuple


class Meaning(NamedTuple):
    name: str
    title: str  # fits into a sentence
    text: str

    @property
    def heading(self) -> str:
        return self.title.capitalize() + f" ({self.name})" * (self.name != self.title)


_TABLE = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
MEANINGS = {name: Meaning(name, **entry) for name, entry in _TABLE.items()}
