"""Results as tables of strings, which the terminal and the page both show."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from conformative_eval.scoring.results import Measure, Scores
from conformative_eval.study.results import Comparison, Results


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]
    notes: list[str]

    def __str__(self) -> str:
        lines = [self.header, *self.rows]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        grid = ["  ".join(map(str.ljust, line, widths, strict=True)).rstrip() for line in lines]
        notes = [f"- {note}" for note in self.notes]
        return "\n".join([self.title, *(grid if self.rows else []), *notes]) + "\n"


def number(value: float) -> str:
    return f"{value:.{1 if abs(value) >= 100 else 2 if abs(value) > 1 else 3}f}"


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
    return Table(title, ["metric", *sets], rows, [*notes, *reasons])


def scores_table(scores: Scores, intervals: bool = True) -> Table:
    facts = [f"prompts: {scores.num_prompts}", f"texts in a group: {scores.group_size}"]
    facts += [f"K: {scores.entropy_rank}"] * (scores.group_size > 1)
    facts += [f"{role}: {name}" for role, name in scores.models.items()]
    return measures_table(f"Scores ({'; '.join(facts)})", scores.sets, scores.notes, intervals)


def tests_table(title: str, family: list[Comparison]) -> Table:
    header = [
        "comparison",
        "metric",
        "difference [95%]",
        "t",
        "d_z",
        "p >",
        "p two-sided",
        "p Holm",
    ]
    rows, notes = [], []
    for c in family:
        claim = f"{c.first} > {c.second}"
        if test := c.test:
            difference = cell(Measure(value=test.difference, interval=test.interval))
            p_values = (f"{p:.2g}" for p in (test.p_one_tailed, test.p_two_sided, test.p_holm))
            sizes = (f"{size:.2f}" for size in (test.t, test.effect_size))
            rows.append([claim, c.metric, difference, *sizes, *p_values])
        else:
            notes.append(f"No test of {claim} on {c.metric}: {c.reason}.")
    return Table(title, header, rows, notes)


def summary_tables(results: Results, intervals: bool = True) -> Iterator[Table]:
    yield scores_table(results.scores, intervals)
    if results.length_matched:
        title = "Scores with the arms cut to equal lengths"
        yield measures_table(title, results.length_matched.sets, (), intervals)
    if results.gap_closed:
        title = "Share of the gap closed (0 is the instruct model, 1 the base)"
        yield measures_table(title, results.gap_closed, (), intervals=True)


def terminal_report(results: Results) -> str:
    tests = [tests_table(e.title, e.diversity) for e in results.experiments.values() if e.diversity]
    return "\n".join(map(str, [*summary_tables(results, intervals=False), *tests]))
