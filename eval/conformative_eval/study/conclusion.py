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
    """The lead goes to the most diverse arm that gains clearly within the loss allowed, if any."""
    scores, tested = results.scores, [c for c in found.diversity if c.test]
    if not tested:
        return Conclusion(_untested(found, scores), [])
    metric = min((c.metric for c in tested), key=_BEST_FIRST.index)
    leads = [c.leader_first() for c in tested if c.metric == metric]

    def rank(lead: Comparison) -> tuple[bool, float, float]:
        goal = Goal(lead.second, metric)
        stands = lead.is_clear and not goal.breaches(scores, lead.first)
        ahead, behind = (goal.diversity_of(scores, arm) for arm in (lead.first, lead.second))
        return stands, ahead, -behind

    def told(lead: Comparison) -> str:
        matched = [c.leader_first() for c in found.length_matched if c.test]
        sentences = [lead_sentence(lead, scores)]
        if lead.is_clear and any(c.metric == metric for c in matched):
            holds = any(c.is_clear and c.claim == lead.claim for c in matched)
            sentences += ["It is not clear once the texts are cut to equal lengths."] * (not holds)
        cost = cost_sentence(Goal(lead.second, metric), lead.first, results, found.quality)
        return " ".join([*sentences, cost])

    best, *others = sorted(leads, key=rank, reverse=True)
    return Conclusion(told(best), list(map(told, others)))


def lead_sentence(lead: Comparison, scores: Scores, subject: str = "") -> str:
    """`lead` has a test, and its first arm is ahead."""
    assert lead.test
    size = number(lead.test.difference)
    if lead.test.interval:
        size += "; 95% interval {} to {}".format(*map(number, lead.test.interval))
    return (
        f"{subject or quoted(lead.first)} is ahead of {quoted(lead.second)} in "
        f"{versus(scores, lead.metric, lead.first, lead.second)}, and on {lead.test.num_prompts} "
        f"prompts that lead {'is clear' if lead.is_clear else 'could be chance'} ({size})."
    )


def cost_sentence(goal: Goal, arm: str, results: Results, quality: Iterable[Comparison]) -> str:
    """The losses that are large or clear, and the work that the arm adds."""
    scores = results.scores
    large, losses = goal.breaches(scores, arm), goal.losses(scores, arm)
    tests = [c for c in quality if {c.first, c.second} == {arm, goal.baseline}]
    clear = {test.metric for test in tests if test.is_clear}
    worse = [m for m, loss in losses.items() if m in large or (m in clear and loss > 0)]
    if worse:
        costs = listed(versus(scores, metric, arm, goal.baseline, "{} ({})") for metric in worse)
        sentence = f"It does {'markedly' if large else 'a little'} worse in {costs}"
    elif losses:
        sentence = f"It shows no marked loss in {listed((MEANINGS[m].title for m in losses), 'or')}"
    else:
        sentence = "Its quality was not measured"
    own, other = (_work(results.settings.get(name, {})) for name in (arm, goal.baseline))
    added = [work for work in own if work not in other]
    return sentence + f", and it {listed(added)}" * bool(added) + "."


def versus(scores: Scores, metric: str, arm: str, other: str, form: str = "{}, {}") -> str:
    values = (scores.sets[name][metric].value for name in (arm, other))
    shown = ("no value" if value is None else number(value) for value in values)
    return form.format(MEANINGS[metric].title, " against ".join(shown))


def quoted(arm: str) -> str:
    return f"\N{LEFT DOUBLE QUOTATION MARK}{arm}\N{RIGHT DOUBLE QUOTATION MARK}"


def listed(items: Iterable[str], joint: str = "and") -> str:
    *first, last = [*items] or [""]
    return f"{', '.join(first)} {joint} {last}" if first else last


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
