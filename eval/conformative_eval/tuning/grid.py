"""The settings to try: mixtures, and the instruct model's own temperature and min-p curves."""

import json
import shlex
from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from typing import Any, Literal, NamedTuple

from conformative import UserError
from conformative_client import Settings
from conformative_client.values import parse_json

Grid = dict[str, list[Any]]  # option -> values; it stands for every combination
Family = Literal["baseline", "temperature", "min-p", "mixed"]

BASELINE = "instruct"
TEMPERATURE_FACTORS = (0.8, 1.1, 1.2, 1.35, 1.5, 2.0)
MIN_P = 0.05
_GAMMAS = (0.75, 0.5, 0.25, 0.0)
_PLAIN_OPTIONS = {"temperature", "top_p", "top_k", "min_p", "typical_p"}


class Candidate(NamedTuple):
    name: str
    family: Family
    options: dict[str, Any]

    def arm(self) -> dict[str, Any]:
        """As a study's arm. What the client has no setting for goes in the request as it is."""
        own = {key: value for key, value in self.options.items() if key in Settings.model_fields}
        extra = {key: value for key, value in self.options.items() if key not in own}
        plain = self.family != "mixed"
        return own | {"extra_body": extra} | ({"model": "instruct"} if plain else {})


def parse_grid(text: str) -> Grid:
    """Read `gamma=0.5,0.25 base_context=same`. A value is JSON, or else text."""
    grid = {}
    try:
        terms = shlex.split(text)
    except ValueError:
        terms = []
    for term in terms or [text]:
        option, _, values = term.partition("=")
        if not (option and values):
            raise UserError(f"--grid {text!r}: expected terms like gamma=0.5,0.25 top_p=0.99.")
        grid[option.replace("-", "_")] = [_value(value) for value in values.split(",")]
    return grid


def default_grids(settings: Settings) -> list[Grid]:
    gammas = list(dict.fromkeys([*_GAMMAS, *[settings.gamma] * (settings.gamma is not None)]))
    cooler, warmer = (round(settings.temperature * factor, 3) for factor in (0.85, 1.15))
    return [
        {"gamma": gammas},
        {"gamma": gammas, "temperature": [warmer]},
        {"gamma": gammas, "temperature": [cooler], "top_p": [0.99]},
        {"gamma": [0.5, 0.25], "base_context": ["same"]},
        {"gamma": [1.0, 0.75, 0.5], "spread": [1.0]},
    ]


def candidates(
    settings: Settings, grids: Iterable[Grid], temperatures: Sequence[float], min_p: float
) -> list[Candidate]:
    """The baseline comes first: the instruct model under the user's own settings."""
    own = settings.temperature
    temperatures = sorted(
        {own, *(temperatures or (round(own * f, 3) for f in TEMPERATURE_FACTORS))}
    )
    found = [Candidate(BASELINE, "baseline", {})]
    for grid in grids:
        gamma = {} if settings.gamma is None else {"gamma": [settings.gamma]}
        found += _expand(gamma | grid, "mixed")
    found += _expand({"temperature": [t for t in temperatures if t != own]}, "temperature")
    if min_p:
        hot = [t for t in temperatures if t >= own]
        found += _expand({"min_p": [min_p], "top_p": [1.0], "temperature": hot}, "min-p")
    return list({candidate.name: candidate for candidate in found}.values())


def _expand(grid: Grid, family: Family) -> Iterator[Candidate]:
    for values in product(*grid.values()):
        options = dict(zip(grid, values, strict=True))
        name = " ".join(
            f"{k}={v:g}" if isinstance(v, float) else f"{k}={v}" for k, v in options.items()
        )
        if family != "mixed":
            yield Candidate(f"{BASELINE} {name.replace(' top_p=1 ', ' ')}", family, options)
        elif options.get("gamma") == 1 and options.keys() <= {"gamma", *_PLAIN_OPTIONS}:
            raise UserError(f"--grid: {name} is plain sampling. Use --temperatures or --min-p.")
        else:
            yield Candidate(name, family, options)


def _value(text: str) -> Any:
    try:
        return parse_json(text)
    except json.JSONDecodeError:
        return text
