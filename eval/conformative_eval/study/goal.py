"""What makes an arm better than a baseline: more diversity, within a stated loss of quality."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from conformative_eval.scoring.results import Scores

# How much worse than the baseline an arm may be, each in its metric's own unit.
MAX_LOSS = {
    "usable": 0.05,
    "judge": 0.5,
    "likelihood": 0.3,
    "relevance": 0.03,
    "repetition": 0.03,
    "ended": 0.1,
    "empty": 0.02,
    "precision": 0.05,
    "mauve": 0.1,
}
LOWER_IS_BETTER = ("repetition", "empty")


class Goal(NamedTuple):
    baseline: str
    diversity: str
    max_loss: Mapping[str, float] = MAX_LOSS

    def diversity_of(self, scores: Scores, arm: str) -> float:
        value = scores.sets[arm][self.diversity].value
        return -math.inf if value is None else value

    def losses(self, scores: Scores, arm: str) -> dict[str, float]:
        """On each measure of quality that the baseline has. Having no value is the worst loss."""
        losses = {}
        for metric in self.max_loss:
            if (own := scores.sets[self.baseline].get(metric)) and own.value is not None:
                value = scores.sets[arm][metric].value
                losses[metric] = math.inf if value is None else sign(metric) * (own.value - value)
        return losses

    def breaches(self, scores: Scores, arm: str) -> dict[str, float]:
        """The losses that are larger than allowed, by more than rounding."""
        losses = self.losses(scores, arm).items()
        return {metric: loss for metric, loss in losses if round(loss, 9) > self.max_loss[metric]}


def sign(metric: str) -> int:
    return -1 if metric in LOWER_IS_BETTER else 1
