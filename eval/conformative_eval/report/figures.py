"""Panels that each fit a phone: one by one for the page, and side by side for a paper."""

import base64
import io
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from conformative_eval.scoring.meanings import MEANINGS, Meaning
from conformative_eval.scoring.results import Measure, Scores, number, paired
from conformative_eval.study.results import Comparison

BLUE, RED, GREEN, GREY = "#0072b2", "#d55e00", "#009e73", "#767676"  # safe for the colour-blind
_WIDTH_IN, _TITLE_IN, _ROW_IN = 3.8, 0.3, 0.62
_COLUMNS = 3
_STYLE: dict[Any, Any] = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.family": "sans-serif",
    "font.size": 9,
    "savefig.dpi": 160,
    "svg.fonttype": "none",  # The browser has letters that Matplotlib's font lacks.
    "text.parse_math": False,  # An arm's name may hold a dollar sign.
}


class Panel(NamedTuple):
    meaning: Meaning
    draw: Callable[[Axes], None]
    height_in: float
    left_in: float = 0.15  # this and the next are margins, for what is written beside the axes
    bottom_in: float = 0.3

    @property
    def svg(self) -> str:
        """In base64."""
        with matplotlib.rc_context(_STYLE):
            _figure([self]).savefig(content := io.BytesIO(), format="svg")
        return base64.b64encode(content.getvalue()).decode()


class _Row(NamedTuple):
    label: str
    measure: Measure
    prompts: Iterable[float]
    note: str = ""
    is_marked: bool = True


def difference_panels(family: Sequence[Comparison], scores: Scores) -> list[Panel]:
    """For each metric, the differences that its paired tests are about."""
    rows: dict[str, list[_Row]] = {}
    for c in family:
        if c.test:
            first, second = paired(*(scores.sets[arm][c.metric] for arm in (c.first, c.second)))
            measure = Measure(value=c.test.difference, interval=c.test.interval)
            label = f"{c.first} \N{MINUS SIGN} {c.second}"
            note = "clear" if c.is_clear else "could be chance"
            row = _Row(label, measure, first - second, note, c.is_clear)
            rows.setdefault(c.metric, []).append(row)
    return _panels(rows, from_zero=True)


def mean_panels(arms: Sequence[str], metrics: Sequence[str], scores: Scores) -> list[Panel]:
    rows: dict[str, list[_Row]] = {}
    for metric in metrics:
        for arm in arms:
            if (measure := scores.sets[arm].get(metric)) and measure.value is not None:
                rows.setdefault(metric, []).append(_Row(arm, measure, measure.per_prompt.values()))
    return _panels(rows, from_zero=False)


def save_figure(panels: Sequence[Panel], out: Path, name: str) -> None:
    if panels:
        (out / "figures").mkdir(parents=True, exist_ok=True)
        with matplotlib.rc_context(_STYLE):
            figure = _figure(panels)
            for suffix in ("pdf", "png"):
                figure.savefig(out / "figures" / f"{re.sub(r'[^\w-]', '_', name)}.{suffix}")


def _figure(panels: Sequence[Panel]) -> Figure:
    """A panel has the same size wherever it is drawn, so what fits in one place fits in all."""
    cell_in = _TITLE_IN + max(panel.height_in + panel.bottom_in for panel in panels)
    size = _WIDTH_IN * min(len(panels), _COLUMNS), cell_in * math.ceil(len(panels) / _COLUMNS)
    figure = Figure(figsize=size)
    for place, panel in enumerate(panels):
        row, column = divmod(place, _COLUMNS)
        left, top = column * _WIDTH_IN + 0.1, size[1] - row * cell_in
        figure.text(left / size[0], (top - 0.2) / size[1], panel.meaning.heading, weight="bold")
        x, y = column * _WIDTH_IN + panel.left_in, top - _TITLE_IN - panel.height_in
        width = _WIDTH_IN - panel.left_in - 0.2
        box = x / size[0], y / size[1], width / size[0], panel.height_in / size[1]
        panel.draw(figure.add_axes(box))
    return figure


def _panels(rows: Mapping[str, list[_Row]], from_zero: bool) -> list[Panel]:
    return [
        Panel(MEANINGS[metric], partial(_draw_rows, own, from_zero), _ROW_IN * len(own))
        for metric, own in rows.items()
    ]


def _draw_rows(rows: Sequence[_Row], from_zero: bool, axes: Axes) -> None:
    across = {"transform": axes.get_yaxis_transform(), "fontsize": 8.5}
    backed: dict[str, Any] = across | {"bbox": {"color": "white", "pad": 0.5}}
    for y, (label, measure, prompts, note, is_marked) in enumerate(rows):
        value, spread = measure.value or 0, measure.spread or 0
        colour, fill = (BLUE, BLUE) if is_marked else (GREY, "white")
        axes.plot(ticks := list(prompts), [y] * len(ticks), "|", color=colour, alpha=0.4)
        axes.plot(measure.interval or (value - spread, value + spread), [y, y], color=colour, lw=2)
        axes.plot(value, y, "o", color=colour, markerfacecolor=fill, markersize=7)
        axes.text(0, y - 0.45, label, **backed)
        shown = "+" * (from_zero and value > 0) + number(value) + f", {note}" * bool(note)
        axes.text(0, y - 0.2, shown, color=colour, weight="bold" if is_marked else None, **backed)
    if from_zero:
        axes.axvline(0, color="black", linewidth=0.8, zorder=1)
    axes.set(ylim=(len(rows) - 0.75, -0.75), yticks=[])
    axes.locator_params("x", nbins=5)
    axes.spines.left.set_visible(False)
