"""The settings to try: mixtures, and the instruct model's own temperature and min-p curves."""

import shlex
from collections.abc import Iterable, Sequence
from itertools import product
from typing import Any

from conformative import UserError
from conformative_client import Settings
from conformative_client.values import json_or_text
from conformative_eval.study.spec import Arm

Grid = dict[str, list[Any]]  # option -> values; it stands for every combination

BASELINE = "instruct"
_FACTORS = (0.8, 1.1, 1.2, 1.35, 1.5, 2.0)  # of the user's temperature
MIN_P = 0.05
_GAMMAS = (0.75, 0.5, 0.25, 0.0)
_PLAIN_OPTIONS = {"gamma", "temperature", "top_p", "top_k", "min_p", "typical_p"}
_FAMILIES = {"gamma": "plain", "min_p": "min-p", "temperature": "temperature"}  # by first match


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
        grid[option.replace("-", "_")] = [json_or_text(value) for value in values.split(",")]
    return grid


def default_grids(settings: Settings) -> list[Grid]:
    gammas = [*_GAMMAS, *[settings.gamma] * (settings.gamma not in (None, 1))]
    cooler, warmer = (round(settings.temperature * factor, 3) for factor in (0.85, 1.15))
    return [
        {"gamma": gammas},
        {"gamma": gammas, "temperature": [warmer]},
        {"gamma": gammas, "temperature": [cooler], "top_p": [0.99]},
        {"gamma": [0.5, 0.25], "base_context": ["same"]},
        {"gamma": [1.0, 0.75, 0.5], "spread": [1.0]},
    ]


def arms_to_try(
    settings: Settings, grids: Iterable[Grid], temperatures: Sequence[float], min_p: float
) -> dict[str, dict[str, Any]]:
    """A study's arms. The first is the baseline: the instruct model under the user's settings."""
    own = settings.temperature
    temperatures = sorted({own, *(temperatures or (round(own * f, 3) for f in _FACTORS))})
    gamma = {} if settings.gamma is None else {"gamma": [settings.gamma]}
    arms: dict[str, dict[str, Any]] = {BASELINE: {"model": "instruct"}}
    for grid in (gamma | given for given in grids):
        for values in product(*grid.values()):
            options = dict(zip(grid, values, strict=True))
            arms[_name(options)] = _arm(options)
    curves = [{"temperature": t} for t in temperatures if t != own]
    curves += [{"min_p": min_p, "temperature": t} for t in temperatures if min_p and t >= own]
    for options in curves:
        no_top_p = {"top_p": 1.0} if "min_p" in options else {}
        arms[f"{BASELINE} {_name(options)}"] = arms[BASELINE] | options | no_top_p
    return arms


def family(arm: Arm) -> str:
    """All but "mixed" are plain sampling."""
    if arm.sampling.get("model") != "instruct":
        return "mixed"
    varied = (name for key, name in _FAMILIES.items() if key in arm.sampling)
    return next(varied, "baseline")


def _arm(options: dict[str, Any]) -> dict[str, Any]:
    """What the client has no setting for goes in the request as it is."""
    own = {key: value for key, value in options.items() if key in Settings.model_fields}
    extra = {key: value for key, value in options.items() if key not in own}
    is_plain = options.get("gamma") == 1 and options.keys() <= _PLAIN_OPTIONS
    return own | {"extra_body": extra} | ({"model": "instruct"} if is_plain else {})


def _name(options: dict[str, Any]) -> str:
    return " ".join(
        f"{k}={v:g}" if isinstance(v, float) else f"{k}={v}" for k, v in options.items()
    )
