"""The model names of a pair, and the options that a request's name and body add up to."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

from conformative import UserError
from conformative_server.options import DIVERSE, SUFFIXES, OptionError, Options
from conformative_server.pair import PairConfig


@dataclass(frozen=True)
class Name:
    settings: Mapping[str, Any]
    fixed: bool = False  # whether a request that contradicts `settings` is refused


def extra_names(served: list[str], pair: PairConfig) -> dict[str, Name]:
    """The names to list after those in `served`. Raises `UserError` if an alias takes one."""
    instruct, diverse, base = (f"{served[0]}:{role}" for role in SUFFIXES)
    if taken := pair.aliases.keys() & {*served, instruct, diverse, base}:
        raise UserError(f"The alias {min(taken)} is already a model's name. Choose another.")
    names = {instruct: Name({"gamma": 1.0, "spread": 0.0, "base_only": False}, fixed=True)}
    names |= {alias: Name(options) for alias, options in pair.aliases.items()}
    if pair.allows_spread:
        names[diverse] = Name(DIVERSE)
    if pair.expose_base:
        names[base] = Name({"base_only": True}, fixed=True)
    return names


def requested_options(body: Mapping[str, Any], name: Name) -> dict[str, Any]:
    """The options that a request sets, not yet validated. Raises `OptionError` on a conflict."""
    nested, top_level = _ours(body.get("vllm_xargs") or {}), _ours(body)
    _agree(top_level, nested, "vllm_xargs")
    requested = nested | top_level
    if name.fixed:
        _agree(requested, name.settings, "the model's name")
    return {**name.settings, **requested}


def refuse_misspellings(unknown: Iterable[str]) -> None:
    """Raise `OptionError` for a field that vLLM would ignore and that resembles an option."""
    for field in unknown:
        if close := get_close_matches(field.lower(), Options.model_fields, n=1, cutoff=0.85):
            raise OptionError(field, f"no such option. Did you mean {close[0]}?")


def _ours(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {k: v for k in Options.model_fields if (v := fields.get(k)) is not None}


def _agree(given: Mapping[str, Any], other: Mapping[str, Any], where: str) -> None:
    for field, value in given.items():
        if field in other and other[field] != value:
            raise OptionError(field, f"got {value!r:.60}, but {where} sets {other[field]!r:.60}")
