"""The model names of a pair, and the options that each implies."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from conformative import UserError
from conformative.options import DIVERSE, SUFFIXES
from conformative_server.api.fields import agree
from conformative_server.pair.config import PairConfig

# One model alone samples as in plain vLLM, whatever the server's defaults for the pair.
UNTRUNCATED = {"truncate": False, "typical_p": 1.0, "xtc_probability": 0.0}


@dataclass(frozen=True)
class Name:
    defaults: Mapping[str, Any] = field(default_factory=dict)
    fixed: Mapping[str, Any] = field(default_factory=dict)

    def options(self, requested: Mapping[str, Any]) -> dict[str, Any]:
        """Raises `OptionError` if the request contradicts what the name fixes."""
        agree(requested, self.fixed, "the model's name")
        return {**self.defaults, **self.fixed, **requested}


def extra_names(served: list[str], pair: PairConfig) -> dict[str, Name]:
    """The names to list after those in `served`. Raises `UserError` if an alias takes one."""
    instruct, diverse, base = (f"{served[0]}:{role}" for role in SUFFIXES)
    if taken := pair.aliases.keys() & {*served, instruct, diverse, base}:
        raise UserError(f"The alias {min(taken)} is already a model's name. Choose another.")
    names = {instruct: Name(UNTRUNCATED, fixed={"gamma": 1.0, "spread": 0.0, "base_only": False})}
    names |= {alias: Name(options) for alias, options in pair.aliases.items()}
    if pair.min_gamma == 0:
        names[diverse] = Name(DIVERSE)
    if pair.expose_base:
        names[base] = Name(
            UNTRUNCATED | {"base_context": "same", "spread": 0.0}, fixed={"base_only": True}
        )
    return names
