"""Diversity against a measure of quality, with a number for every setting that hides no other."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from conformative_eval.report.figures import BLUE, GREEN, GREY, RED, Panel
from conformative_eval.scoring.meanings import MEANINGS
from conformative_eval.study.goal import sign
from conformative_eval.tuning.grid import BASELINE
from conformative_eval.tuning.stages import Tuning

_STYLES = {  # by family: the legend, the marker, and the colour
    "mixed": ("mix or spread", "o", BLUE),
    "temperature": ("temperature", "s", RED),
    "min-p": ("min-p", "^", GREEN),
    "plain": ("other plain", "v", GREY),
    "baseline": ("your settings", "D", "black"),
}
_CURVES = ("temperature", "min-p")
# Half of the width and height that each takes up, in points.
_LABEL_PT, _MARKER_PT, _RING_PT = np.array([6.5, 5]), 2.5, 7
_DIRECTIONS = 16
_KEY: dict[str, Any] = {"fontsize": 8, "handlelength": 1.2, "columnspacing": 1, "markerscale": 0.8}


def frontier_panels(tuning: Tuning) -> list[Panel]:
    """One for each measure of quality on which the settings differ."""
    sets = [tuning.sweep.scores.sets[name] for name in tuning.families]
    return [
        Panel(MEANINGS[metric], partial(_draw, tuning, metric), 3, left_in=0.55, bottom_in=1.05)
        for metric in tuning.max_loss
        if len({measures[metric].value for measures in sets}) > 1
    ]


def label_places(points: np.ndarray, radii: np.ndarray, size: np.ndarray) -> Iterator[np.ndarray]:
    """For each point, the nearest place within `size` that no marker or earlier label takes."""
    turns = np.exp(2j * np.pi * np.arange(_DIRECTIONS) / _DIRECTIONS)
    steps = np.outer(np.arange(10, size.max(), 4), turns).ravel()
    offsets = np.column_stack([steps.real, steps.imag])
    taken, extents = points, np.column_stack([radii, radii])
    for point in points:
        places = point + offsets
        places = places[((places >= _LABEL_PT) & (places <= size - _LABEL_PT)).all(1)]
        clashes = (abs(places[:, None] - taken) < extents + _LABEL_PT).all(2).sum(1)
        yield (place := places[clashes.argmin()])
        taken, extents = np.vstack([taken, place]), np.vstack([extents, _LABEL_PT])


def _draw(tuning: Tuning, metric: str, axes: Axes) -> None:
    points: dict[str, Any] = {}
    for name, measures in tuning.sweep.scores.sets.items():
        point = measures[tuning.diversity].value, measures[metric].value
        if name in tuning.families and None not in point:
            points[name] = point

    def mark(names: list[str], label: str, shape: str, **style: Any) -> None:
        if shown := [points[name] for name in names if name in points]:
            axes.plot(*np.transpose(shown), shape, label=label, **style)

    for family, (label, shape, colour) in _STYLES.items():
        names = [name for name in points if tuning.families[name] == family]
        mark(names, label, shape, color=colour, markersize=3.5)
        if family in _CURVES:
            mark(names, "", "-", color=colour, linewidth=3, alpha=0.12, zorder=0.5)
    ring = {"color": "black", "fillstyle": "none", "markersize": 2 * _RING_PT - 2}
    mark(tuning.finalists, "finalist", "o", **ring)
    star = {"color": "gold", "markeredgecolor": "black", "markeredgewidth": 0.5, "zorder": 1}
    mark([tuning.recommended], "recommended", "*", markersize=2 * _RING_PT + 4, **star)

    limit = points[BASELINE][1] - sign(metric) * tuning.max_loss[metric]
    axes.axhline(limit, color=GREY, linestyle="--", linewidth=0.8)
    axes.margins(0.1)
    axes.autoscale_view()
    axes.set_ylim(*axes.get_ylim()[:: sign(metric)])
    axes.axhspan(limit, axes.get_ylim()[0], color="#f2f2f2", zorder=0)
    axes.set_xlabel(MEANINGS[tuning.diversity].heading)
    axes.legend(loc="upper center", bbox_to_anchor=(0.44, -0.15), ncols=3, frameon=False, **_KEY)

    scale = 72 / axes.figure.dpi
    at = (axes.transData.transform(list(points.values())) - axes.bbox.min) * scale
    ringed = [name in (*tuning.finalists, tuning.recommended) for name in points]
    radii = np.where(ringed, _RING_PT, _MARKER_PT)
    places = label_places(at, radii, np.multiply(axes.bbox.size, scale))
    for name, offset in zip(points, list(places) - at, strict=True):
        colour = _STYLES[tuning.families[name]][2]
        line = {"arrowstyle": "-", "color": colour, "linewidth": 0.5, "shrinkA": 0, "shrinkB": 2}
        style: dict[str, Any] = {"color": colour, "fontsize": 7.5, "ha": "center", "va": "center"}
        text = str(list(tuning.families).index(name) + 1)
        axes.annotate(text, points[name], offset, "data", "offset points", line, **style)
