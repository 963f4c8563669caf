"""An experiment in plain sentences: which arm is ahead, by how much, how surely, at what cost."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from conformative_eval.scoring.meanings import MEANINGS
from conformative_eval.scoring.results import Scores, number
from conformative_eval.study.goal import Goal
from conformative_eval.study.results import Comparison, Findings, Results

_BEST_FIRST = ("distinct_usable", "vendi_embedding", "vendi_ngram", "truncated_entropy")


class Conclusion(NamedTuple):
    summary: str
    remarks: list[str]  # on the other arms


def conclude(found: Findings, results: Results) -> Conclusion:
    """First comes the most diverse arm that gains within the loss allowed, clearly if any does."""
    scores, tested = results.scores, [c for c in found.diversity if c.test]
    if not tested:
        return Conclusion(_untested(found, scores), [])
    metric = min((c.metric for c in tested), key=_BEST_FIRST.index)
    tested = [c for c in tested if c.metric == metric]

    def rank(c: Comparison) -> tuple[bool, bool, float, float]:
        goal = Goal(c.second, metric)
        gains = c.is_ahead and not goal.breaches(scores, c.first)
        first, second = (goal.diversity_of(scores, arm) for arm in (c.first, c.second))
        return gains, gains and c.is_clear, first, -second

    def told(c: Comparison) -> str:
        sentences = [lead_sentence(c, scores)]
        matched = next((m for m in found.length_matched if m.claim == c.claim and m.test), c)
        if c.is_clear and not (matched.is_clear and matched.is_ahead == c.is_ahead):
            sentences.append("That is not clear once the texts are cut to equal lengths.")
        cost = cost_sentence(Goal(c.second, metric), c.first, results, found.quality)
        return " ".join([*sentences, cost])

    summary, *remarks = map(told, sorted(tested, key=rank, reverse=True))
    return Conclusion(summary, remarks)


def lead_sentence(c: Comparison, scores: Scores, subject: str = "") -> str:
    assert c.test
    place = "ahead of" if c.is_ahead else "behind"
    sureness = "is clear" if c.is_clear else "could be chance"
    return (
        f"{subject or quoted(c.first)} is {place} {quoted(c.second)} in "
        f"{versus(scores, c.metric, c.first, c.second)}, and on {c.test.num_prompts} prompts that "
        f"difference of {number(abs(c.test.difference))} {sureness} (p = {c.test.p_holm:.2g})."
    )


def cost_sentence(goal: Goal, arm: str, results: Results, quality: Iterable[Comparison]) -> str:
    """The losses that are large or clear, and the work that the arm adds."""
    scores = results.scores
    large, losses = goal.breaches(scores, arm), goal.losses(scores, arm)
    tests = [c for c in quality if {c.first, c.second} == {arm, goal.baseline}]
    clear = {test.metric for test in tests if test.is_clear}
    small = [m for m, loss in losses.items() if m in clear and m not in large and loss > 0]
    costs = [
        f"{degree} worse in {listed(versus(scores, m, arm, goal.baseline) for m in metrics)}"
        for degree, metrics in (("markedly", [*large]), ("a little", small))
        if metrics
    ]
    if costs:
        sentence = f"It does {', and '.join(costs)}"
    elif losses:
        measured = ", ".join(MEANINGS[metric].title for metric in losses)
        sentence = f"It shows no marked loss of quality ({measured})"
    else:
        sentence = "Its quality was not measured"
    own, other = (_work(results.settings.get(name, {})) for name in (arm, goal.baseline))
    added = [work for work in own if work not in other]
    return f"{sentence}, and it {listed(added)}." if added else f"{sentence}."


def versus(scores: Scores, metric: str, arm: str, other: str, form: str = "{} ({})") -> str:
    values = (scores.sets[name][metric].value for name in (arm, other))
    shown = ("no value" if value is None else number(value) for value in values)
    return form.format(MEANINGS[metric].title, " against ".join(shown))


def quoted(arm: str) -> str:
    return f"\N{LEFT DOUBLE QUOTATION MARK}{arm}\N{RIGHT DOUBLE QUOTATION MARK}"


def listed(items: Iterable[str]) -> str:
    *first, last = items
    return f"{', '.join(first)} and {last}" if first else last


def _untested(found: Findings, scores: Scores) -> str:
    for metric in _BEST_FIRST:
        measures = {arm: scores.sets[arm].get(metric) for arm in found.arms}
        if values := {arm: m.value for arm, m in measures.items() if m and m.value is not None}:
            arm = max(values, key=values.__getitem__)
            reason = next((c.reason for c in found.diversity), "no two arms are compared")
            return (
                f"{quoted(arm)} has the highest {MEANINGS[metric].title}, {number(values[arm])}. "
                f"Nothing was tested, because {reason}."
            )
    return "Variety was not measured. That takes several texts for a prompt, and a metric of it."


def _work(sent: dict[str, Any]) -> list[str]:
    """What an arm's settings make the server do beyond plain sampling."""
    options = (sent.get("server") or {}).get("settings", {}) | sent
    mixes = options.get("gamma", 1) < 1 and not options.get("base_only")
    works = {"runs two models for each token": mixes, "draws spare samples": options.get("spread")}
    return [work for work, is_done in works.items() if is_done]
