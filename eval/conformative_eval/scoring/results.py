"""What scoring gives. A metric has a finite value or a reason for having none, never NaN."""

from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np
from pydantic import BaseModel, ConfigDict

from conformative_eval.metrics import Undefined
from conformative_eval.statistics import Interval, ratio_interval


class Measure(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    value: float | None = None
    reason: str | None = None  # why there is no value
    interval: Interval | None = None  # 95%, from resampling prompts
    spread: float | None = None  # standard deviation over seeds
    per_prompt: dict[str, float] = {}
    counts: dict[str, int] = {}  # the values behind each of `per_prompt`

    @classmethod
    def mean_of(cls, prompts: Sequence[str], values: Sequence[float] | np.ndarray) -> Self:
        """The mean of values that each belong to a prompt. A NaN is a value that is missing."""
        groups: dict[str, list[float]] = {}
        for prompt, value in zip(prompts, map(float, values), strict=True):
            if not np.isnan(value):
                groups.setdefault(prompt, []).append(value)
        if not groups:
            raise Undefined("no text has a value")
        counts = {prompt: len(group) for prompt, group in groups.items()}
        return cls._pooled({p: sum(group) / len(group) for p, group in groups.items()}, counts)

    @classmethod
    def over_seeds(cls, measures: Sequence[Self]) -> Self:
        """Seeds are averaged within each prompt: they add precision, but no prompts."""
        values = [measure.value for measure in measures if measure.value is not None]
        if len(values) < len(measures) or len(measures) == 1:
            return next((m for m in measures if m.value is None), measures[0])
        spread = float(np.std(values, ddof=1))
        prompts = [p for p in measures[0].per_prompt if all(p in m.per_prompt for m in measures)]
        if not prompts:
            return cls(value=float(np.mean(values)), spread=spread)
        means = {p: float(np.mean([m.per_prompt[p] for m in measures])) for p in prompts}
        counts = {p: sum(m.counts[p] for m in measures) for p in prompts}
        return cls._pooled(means, counts).model_copy(update={"spread": spread})

    @classmethod
    def _pooled(cls, means: dict[str, float], counts: dict[str, int]) -> Self:
        weights = np.array(list(counts.values()))
        sums = np.array(list(means.values())) * weights
        interval = ratio_interval(sums, weights)
        return cls(
            value=sums.sum() / weights.sum(), interval=interval, per_prompt=means, counts=counts
        )


class Scores(BaseModel):
    sets: dict[str, dict[str, Measure]]  # by set, then by metric
    num_prompts: int
    group_size: int  # texts of each prompt, which bounds the Vendi Scores
    entropy_rank: int  # the K of Truncated Entropy
    models: Mapping[str, str]  # by role: embedder, reference model, judge
    notes: list[str]


def number(value: float) -> str:
    return f"{value:.{1 if abs(value) >= 100 else 2 if abs(value) > 1 else 3}f}"


def paired(*measures: Measure) -> list[np.ndarray]:
    """Each measure's values on the prompts that all of them have."""
    for measure in measures:
        if not measure.per_prompt:
            raise Undefined(measure.reason or "it has no value for each prompt")
    prompts = [p for p in measures[0].per_prompt if all(p in m.per_prompt for m in measures)]
    return [np.array([measure.per_prompt[p] for p in prompts]) for measure in measures]
