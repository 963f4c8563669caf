"""Choosing finalists on one set of prompts, and judging them on another."""

from collections.abc import Mapping
from typing import NamedTuple

from conformative_eval.scoring.results import Scores
from conformative_eval.statistics import ALPHA
from conformative_eval.study.analysis import compare
from conformative_eval.study.results import Comparison
from conformative_eval.tuning.grid import BASELINE

# How much worse than the baseline a setting may be, each in its metric's own unit.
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
    diversity: str = "vendi_embedding"
    max_loss: Mapping[str, float] = MAX_LOSS

    def limits(self, scores: Scores) -> dict[str, float]:
        """The worst value allowed, for each measure of quality that the baseline has."""
        baseline = {metric: measure.value for metric, measure in scores.sets[BASELINE].items()}
        return {
            metric: value + (loss if metric in LOWER_IS_BETTER else -loss)
            for metric, loss in self.max_loss.items()
            if (value := baseline.get(metric)) is not None
        }

    def breaches(self, scores: Scores, name: str) -> list[str]:
        """The measures on which the setting loses too much, or has no value."""
        return [
            metric
            for metric, limit in self.limits(scores).items()
            if (value := scores.sets[name][metric].value) is None
            or (value > limit if metric in LOWER_IS_BETTER else value < limit)
        ]

    def diversity_of(self, scores: Scores, name: str) -> float:
        value = scores.sets[name][self.diversity].value
        return float("-inf") if value is None else value


class Verdict(NamedTuple):
    name: str  # of the setting to use
    sentences: list[str]
    tests: list[Comparison]


def finalists(families: Mapping[str, str], scores: Scores, goal: Goal) -> dict[str, str]:
    """The best mixture and the best plain setting, if they beat the baseline in the limits."""
    ranked = sorted(families, key=lambda name: -goal.diversity_of(scores, name))
    fit = [name for name in ranked[: ranked.index(BASELINE)] if not goal.breaches(scores, name)]
    mixed = [name for name in fit if families[name] == "mixed"]
    return {name: families[name] for name in mixed[:1] + [n for n in fit if n not in mixed][:1]}


def decide(best: Mapping[str, str], held_out: Scores | None, goal: Goal) -> Verdict:
    """A finalist stands if, on new prompts, it is within the limits and clearly more diverse."""
    if not best or held_out is None:
        reason = "No setting was more diverse than the instruct model within the loss allowed."
        return Verdict(BASELINE, ["Plain sampling wins: keep your settings.", reason], [])
    gains = compare(held_out, [(name, BASELINE) for name in best], [goal.diversity])
    clear = {gain.first for gain in gains if _is_clear(gain)}
    standing, reasons = [], []
    for name in best:
        if breaches := goal.breaches(held_out, name):
            outcome = f"lost too much on {', '.join(breaches)}"
        elif name not in clear:
            outcome = "was not clearly more diverse than the instruct model"
        else:
            outcome = "was clearly more diverse than the instruct model, within the loss allowed"
            standing.append(name)
        reasons.append(f"On {held_out.num_prompts} held-out prompts, {name} {outcome}.")
    if not standing:
        advice = "Nothing was confirmed: keep your settings, or tune on more prompts."
        return Verdict(BASELINE, [advice, *reasons], gains)

    standing.sort(key=lambda name: goal.diversity_of(held_out, name), reverse=True)
    winner, *rivals = standing
    duels = compare(held_out, [(winner, rival) for rival in rivals], [goal.diversity])
    for duel in duels:
        lead = "is clear" if _is_clear(duel) else "could be chance"
        reasons.append(f"The lead of {duel.first} over {duel.second} {lead}.")
    advice = "Use" if best[winner] == "mixed" else "Plain sampling wins: use"
    return Verdict(winner, [f"{advice} {winner}.", *reasons], gains + duels)


def _is_clear(gain: Comparison) -> bool:
    test = gain.test
    return bool(test and test.difference > 0 and test.p_holm is not None and test.p_holm < ALPHA)
