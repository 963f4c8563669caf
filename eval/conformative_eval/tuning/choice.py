"""Choosing finalists on one set of prompts, judging them on another, and saying why."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from conformative_eval.scoring.meanings import MEANINGS
from conformative_eval.scoring.results import Scores, number
from conformative_eval.study.analysis import compare
from conformative_eval.study.conclusion import cost_sentence, lead_sentence, listed, quoted, versus
from conformative_eval.study.goal import Goal
from conformative_eval.study.results import Comparison, Results


class Shortlist(NamedTuple):
    """The mixtures have one entry, and so have the plain settings."""

    finalists: list[str]  # more diverse than the baseline, within the loss allowed
    closest: list[str]  # where there is no such setting


class Verdict(NamedTuple):
    name: str  # of the setting to use
    sentences: list[str]  # the first is the conclusion
    tests: list[Comparison]


def shortlist(families: Mapping[str, str], scores: Scores, goal: Goal) -> Shortlist:
    def shortfall(name: str) -> tuple[bool, float, float]:
        gain = goal.diversity_of(scores, name) - goal.diversity_of(scores, goal.baseline)
        breaches = goal.breaches(scores, name).items()
        excess = (loss / (goal.max_loss[m] or math.ulp(1)) for m, loss in breaches)
        return gain <= 0, max(excess, default=0) if gain > 0 else 0, -gain

    mixed = [name for name in families if families[name] == "mixed"]
    plain = [name for name in families if name not in (*mixed, goal.baseline)]
    best = [min(names, key=shortfall) for names in (mixed, plain) if names]
    finalists = [name for name in best if not any(shortfall(name)[:2])]
    return Shortlist(finalists, [n for n in sorted(best, key=shortfall) if n not in finalists])


def decide(
    short: Shortlist, families: Mapping[str, str], sweep: Scores, held: Results | None, goal: Goal
) -> Verdict:
    """A finalist stands if, on new prompts, it is within the limits and clearly more diverse."""
    misses = [_near_miss(name, families[name], sweep, goal) for name in short.closest]
    if not held:
        advice = "Keep your settings: nothing was more varied within the loss of quality allowed."
        return Verdict(goal.baseline, _opening(advice, misses), [])

    scores = held.scores
    ranked = sorted(short.finalists, key=lambda name: -goal.diversity_of(scores, name))
    gains = compare(scores, [(name, goal.baseline) for name in ranked], [goal.diversity])
    faults = {gain.first: _fault(gain, scores, goal) for gain in gains}
    failures = [f"The finalist {quoted(name)} {fault}." for name, fault in faults.items() if fault]
    if not (standing := [gain for gain in gains if not faults[gain.first]]):
        advice = "Nothing was confirmed: keep your settings, or tune on more prompts."
        return Verdict(goal.baseline, _opening(advice, failures + misses), gains)

    (lead, *rivals), quality = standing, next(iter(held.experiments.values())).quality
    advice = "Use" if families[lead.first] == "mixed" else "Plain sampling wins: use"
    summary = [f"{advice} {quoted(lead.first)}.", lead_sentence(lead, scores, subject="It")]
    summary.append(cost_sentence(goal, lead.first, held, quality))
    duels = compare(scores, [(lead.first, rival.first) for rival in rivals], [goal.diversity])
    remarks = [lead_sentence(duel, scores) for duel in duels if duel.test]
    return Verdict(lead.first, [" ".join(summary), *remarks, *failures, *misses], gains + duels)


def _opening(advice: str, reasons: list[str]) -> list[str]:
    return [" ".join([advice, *reasons[:1]]), *reasons[1:]]


def _near_miss(name: str, family: str, scores: Scores, goal: Goal) -> str:
    kind = "mix" if family == "mixed" else "plain setting"
    closest = f"The closest {kind} was {quoted(name)}, with {_diversity(name, scores, goal)}"
    if goal.diversity_of(scores, name) <= goal.diversity_of(scores, goal.baseline):
        return f"{closest}, which is no gain."
    breaches = goal.breaches(scores, name)
    if math.inf in breaches.values():
        return f"{closest}, but it {_lost(breaches, goal)}."
    wider = " ".join(f"{m}={math.floor(100 * loss + 1) / 100:g}" for m, loss in breaches.items())
    return f"{closest}, but it {_lost(breaches, goal)}; --max-loss {wider} would let it through."


def _fault(gain: Comparison, scores: Scores, goal: Goal) -> str | None:
    had = f"had, on {scores.num_prompts} held-out prompts, {_diversity(gain.first, scores, goal)}"
    if breaches := goal.breaches(scores, gain.first):
        return f"{had}, but {_lost(breaches, goal)}"
    if not gain.test:
        return f"{had}, which cannot be tested: {gain.reason}"
    if not gain.is_ahead:
        return f"{had}, which is no gain"
    return None if gain.is_clear else f"{had}, a gain that could be chance"


def _diversity(name: str, scores: Scores, goal: Goal) -> str:
    return versus(scores, goal.diversity, name, goal.baseline, "{} at {} for your settings")


def _lost(breaches: Mapping[str, float], goal: Goal) -> str:
    return listed(
        f"lost {number(loss)} in {MEANINGS[m].title} where {goal.max_loss[m]:g} is allowed"
        if loss < math.inf
        else f"has no value for {MEANINGS[m].title}"
        for m, loss in breaches.items()
    )
