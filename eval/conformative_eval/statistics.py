"""Intervals and tests. The unit is the prompt, since its texts are not independent."""

from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel
from scipy.special import ndtr, stdtr, stdtrit

from conformative_eval.metrics import Undefined

ALPHA = 0.05
_RESAMPLES = 4000
_BLOCK = 100  # resamples held at once

Interval = tuple[float, float]


class PairedTest(BaseModel):
    num_prompts: int
    difference: float
    interval: Interval | None
    t: float
    effect_size: float  # Cohen's d_z
    p_one_tailed: float  # the paper's test, of a difference above zero
    p_two_sided: float
    p_holm: float | None = None  # two-sided, corrected within its family


def ratio_interval(sums: np.ndarray, weights: np.ndarray) -> Interval | None:
    """A 95% interval for `sums.sum() / weights.sum()`, from resampling prompts.

    Plain percentiles are too narrow for few prompts, so they are moved out by Student's t
    (Hesterberg's expanded percentile interval). There is none for one prompt.
    """
    n = len(sums)
    if n < 2:
        return None
    rng = np.random.default_rng(0)
    draws = (rng.integers(n, size=(_BLOCK, n)) for _ in range(_RESAMPLES // _BLOCK))
    top, bottom = np.hstack([(sums[rows].sum(1), weights[rows].sum(1)) for rows in draws])
    tail = ndtr(np.sqrt(n / (n - 1)) * stdtrit(n - 1, ALPHA / 2))
    with np.errstate(divide="ignore", invalid="ignore"):
        low, high = np.quantile(top / bottom, [tail, 1 - tail], method="nearest")
    return (float(low), float(high)) if np.isfinite([low, high]).all() else None


def paired_test(first: np.ndarray, second: np.ndarray) -> PairedTest:  # [num_prompts] each
    differences = np.asarray(first, np.float64) - second
    n = len(differences)
    if n < 2:
        raise Undefined("a test needs two prompts")
    deviation = differences.std(ddof=1)
    if deviation <= 1e-9 * max(np.abs(first).max(), np.abs(second).max()):
        raise Undefined(f"the difference is {differences.mean():.3g} on every prompt")
    effect_size = differences.mean() / deviation
    t = effect_size * np.sqrt(n)
    return PairedTest(
        num_prompts=n,
        difference=differences.mean(),
        interval=ratio_interval(differences, np.ones(n)),
        t=t,
        effect_size=effect_size,
        p_one_tailed=stdtr(n - 1, -t),
        p_two_sided=2 * stdtr(n - 1, -abs(t)),
    )


def holm(p_values: Sequence[float]) -> list[float]:
    order = np.argsort(p_values)
    scaled = np.asarray(p_values)[order] * np.arange(len(order), 0, -1)
    return np.maximum.accumulate(scaled).clip(max=1)[np.argsort(order)].tolist()


def gap_closed(
    arm: np.ndarray, instruct: np.ndarray, base: np.ndarray
) -> tuple[float, Interval | None]:
    """How far `arm` is on the way from `instruct` (0) to `base` (1)."""
    gap = paired_test(base, instruct)
    if gap.p_two_sided >= ALPHA or gap.interval is None or gap.interval[0] <= 0:
        raise Undefined("the base is not clearly above the instruct model")
    gained = arm - instruct
    return float(gained.mean() / gap.difference), ratio_interval(gained, base - instruct)
