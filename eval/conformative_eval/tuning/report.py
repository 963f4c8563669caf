"""The recommendation, and the frontier of diversity against quality behind it."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from conformative_eval.report.figures import COLOURS, GREY, STYLE
from conformative_eval.report.page import Section, save_figure, write_page
from conformative_eval.report.tables import Table, cell, measures_table, scores_table, tests_table
from conformative_eval.scoring.catalogue import METRICS
from conformative_eval.texts import Text
from conformative_eval.tuning.choice import LOWER_IS_BETTER, Goal
from conformative_eval.tuning.stages import Tuning

_PANELS = 4
_CAPTION = (
    "Up is better in every panel. The dashed line is the loss allowed, and numbers are rows of the "
    "table. The blue line joins the mixtures that no other mixture beats on both axes."
)


def write_tuning(tuning: Tuning, texts: Mapping[str, Sequence[Text]], out: Path) -> Path:
    with matplotlib.rc_context(STYLE):
        image = save_figure(_frontier(tuning), out, "frontier")
    sections = [
        Section("Recommendation", paragraphs=tuning.verdict, snippets=_snippets(tuning)),
        Section("Frontier", [_sweep_table(tuning)], image, _CAPTION),
    ]
    if tuning.held_out:
        tables = [tests_table("Diversity", tuning.tests), scores_table(tuning.held_out.scores)]
        sections.append(Section("Held-out prompts", tables))
    if tuning.refusals:
        note = "A refusal is a reply that opens with a stock English phrase of refusal."
        table = measures_table("Share of replies", tuning.refusals.scores.sets, [note], True)
        sections.append(Section("Refusals", [table]))
    shown = tuning.held_out.scores.sets if tuning.held_out else [tuning.recommended]
    finalists_first = {name: texts[name] for name in (*shown, *texts) if name in texts}
    return write_page(tuning, tuning.sweep, sections, finalists_first, out)


def terminal_summary(tuning: Tuning) -> str:
    flags, body = _snippets(tuning)
    return "\n".join(
        [str(_sweep_table(tuning)), *tuning.verdict, f"flags: {flags}", f"body: {body}"]
    )


def _snippets(tuning: Tuning) -> list[str]:
    return [tuning.flags, json.dumps(tuning.body, ensure_ascii=False)]


def _sweep_table(tuning: Tuning) -> Table:
    scores, goal = tuning.sweep.scores, Goal(tuning.diversity, tuning.max_loss)
    whole = scores_table(scores)
    metrics = [row[0] for row in whole.rows]
    rows = [
        [
            str(number),
            name,
            *(cell(scores.sets[name][m], intervals=False) for m in metrics),
            ", ".join(goal.breaches(scores, name)),
        ]
        for number, name in enumerate(tuning.families, 1)
    ]
    allowed = ", ".join(f"{metric} {loss:g}" for metric, loss in tuning.max_loss.items())
    notes = [f"Loss allowed against row 1: {allowed}.", *whole.notes]
    return Table(whole.title, ["#", "setting", *metrics, "loses too much"], rows, notes)


def _frontier(tuning: Tuning) -> Figure:
    limits = Goal(tuning.diversity, tuning.max_loss).limits(tuning.sweep.scores)
    figure = Figure(figsize=(10, 7.5), layout="constrained")
    panels = figure.subplots(2, _PANELS // 2).flat
    for axes, (metric, limit) in zip(panels, limits.items(), strict=False):
        _panel(axes, tuning, metric)
        axes.axhline(limit, color=GREY, linestyle="--", linewidth=1)
        axes.set(xlabel=METRICS[tuning.diversity].label, ylabel=METRICS[metric].label)
        axes.yaxis.set_inverted(metric in LOWER_IS_BETTER)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=5)
    return figure


def _panel(axes: Axes, tuning: Tuning, metric: str) -> None:
    points = {}
    for number, name in enumerate(tuning.families, 1):
        measures = tuning.sweep.scores.sets[name]
        x, y = measures[tuning.diversity].value, measures[metric].value
        if x is not None and y is not None:
            points[name] = (x, y)
            axes.annotate(str(number), (x, y), (4, 4), textcoords="offset points", fontsize=7)

    def of(*families: str) -> list[tuple[float, float]]:
        names = [name for name in points if tuning.families[name] in families]
        names.sort(key=lambda name: tuning.sweep.settings[name]["temperature"])
        return [points[name] for name in names]

    def draw(shown: Sequence[tuple[float, float]], shape: str, **style: Any) -> None:
        if shown:
            axes.plot(*zip(*shown, strict=True), shape, **style)

    sign = -1 if metric in LOWER_IS_BETTER else 1
    mixed = of("mixed")
    best = [(x, y) for x, y in mixed if not any(u > x and sign * (v - y) > 0 for u, v in mixed)]
    draw(of("baseline", "temperature"), "s-", color=COLOURS[1], label="instruct: temperature")
    draw(of("min-p"), "^-", color=COLOURS[2], label="instruct: min-p and temperature")
    draw(mixed, "o", color=COLOURS[0], label="conformative")
    draw(sorted(best), "-", color=COLOURS[0])
    chosen = [point for name, point in points.items() if name == tuning.recommended]
    draw(chosen, "o", color="black", fillstyle="none", markersize=14, label="recommended")
