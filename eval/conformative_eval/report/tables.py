"""Results as tables of strings, which the terminal and the page both show."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from conformative_eval.scoring.meanings import MEANINGS
from conformative_eval.scoring.results import Measure, Scores, number
from conformative_eval.study.results import Comparison

_RANGES = {"[a, b] and ±": "A 95% interval, and a standard deviation over seeds."}
_TEST_COLUMNS = {
    "difference [95%]": "The first arm less the second, averaged over prompts, and its interval.",
    "clear": "Whether p Holm is below 0.05, so that chance is an unlikely cause.",
    "t": "The statistic of the paired t-test.",
    "d_z": "The difference in standard deviations.",
    "p >": "The one-tailed p-value, for a first arm that is ahead.",
    "p two-sided": "The p-value for a difference in either direction.",
    "p Holm": "The two-sided p-value, raised to allow for the number of tests in this table.",
}


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]
    notes: list[str]
    terms: Mapping[str, str]  # what the page explains beneath it

    def __str__(self) -> str:
        lines = [self.header, *self.rows]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        grid = ["  ".join(map(str.ljust, line, widths, strict=True)).rstrip() for line in lines]
        notes = [f"- {note}" for note in self.notes]
        return "\n".join([self.title, *(grid if self.rows else []), *notes]) + "\n"


def cell(measure: Measure, intervals: bool = True) -> str:
    if measure.value is None:
        return "-"
    if intervals and measure.interval:
        return f"{number(measure.value)} [{', '.join(map(number, measure.interval))}]"
    spread = f" ± {number(measure.spread)}" if intervals and measure.spread is not None else ""
    return number(measure.value) + spread


def measures_table(
    title: str, sets: Mapping[str, Mapping[str, Measure]], notes: Iterable[str], intervals: bool
) -> Table:
    """A row for each metric and a column for each set. Each missing value gets its reason."""
    metrics = list(next(iter(sets.values())))
    rows = [[m, *(cell(measures[m], intervals) for measures in sets.values())] for m in metrics]
    missing: dict[str, list[str]] = {}  # the metrics, by where and why they are missing
    for metric in metrics:
        why = {name: measures[metric].reason for name, measures in sets.items()}
        for reason in filter(None, dict.fromkeys(why.values())):
            names = [name for name in sets if why[name] == reason]
            where = "" if len(names) == len(sets) else f" for {', '.join(names)}"
            missing.setdefault(f"{where}: {reason}", []).append(metric)
    reasons = [f"No {', '.join(names)}{cause}." for cause, names in missing.items()]
    rows = [row for row in rows if set(row[1:]) != {"-"}]
    terms = {name: MEANINGS[name].text for name, *_ in rows}
    return Table(title, ["metric", *sets], rows, [*notes, *reasons], terms | _RANGES)


def scores_table(scores: Scores, intervals: bool = True) -> Table:
    facts = [f"prompts: {scores.num_prompts}", f"texts in a group: {scores.group_size}"]
    facts += [f"K of truncated_entropy: {scores.entropy_rank}"] * (
        scores.group_size > 1 and any("truncated_entropy" in own for own in scores.sets.values())
    )
    facts += [f"{role}: {name}" for role, name in scores.models.items()]
    return measures_table(f"Scores ({'; '.join(facts)})", scores.sets, scores.notes, intervals)


def tests_table(title: str, family: list[Comparison]) -> Table:
    rows, notes = [], []
    for c in family:
        claim = f"{c.first} > {c.second}"
        if test := c.test:
            difference = cell(Measure(value=test.difference, interval=test.interval))
            p_values = (f"{p:.2g}" for p in (test.p_one_tailed, test.p_two_sided, test.p_holm))
            sizes = (f"{size:.2f}" for size in (test.t, test.effect_size))
            rows.append(
                [claim, c.metric, difference, "yes" if c.is_clear else "no", *sizes, *p_values]
            )
        else:
            notes.append(f"No test of {claim} on {c.metric}: {c.reason}.")
    terms = {c.metric: MEANINGS[c.metric].text for c in family}
    return Table(
        title, ["comparison", "metric", *_TEST_COLUMNS], rows, notes, terms | _TEST_COLUMNS
    )
