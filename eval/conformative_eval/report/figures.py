"""The paper's figures: metrics within a prompt above, metrics across prompts below."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from conformative_eval.scoring.catalogue import METRICS, PAPER_ACROSS_PROMPTS, PAPER_PER_PROMPT
from conformative_eval.scoring.results import Measure, Scores
from conformative_eval.study.spec import HUMAN

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")  # colour-blind safe
GREY = "#767676"
STYLE: dict[Any, Any] = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 9,
    "savefig.dpi": 160,
    "text.parse_math": False,  # an arm's name may hold a dollar sign
}


def experiment_figure(scores: Scores, arms: Sequence[str]) -> Figure | None:
    """None when the arms have no value for any of the paper's metrics."""
    arms = list(dict.fromkeys([*arms, *[HUMAN] * (HUMAN in scores.sets)]))
    colours = {name: COLOURS[row % len(COLOURS)] for row, name in enumerate(scores.sets)}

    def has_values(metric: str) -> bool:
        return any(scores.sets[arm].get(metric, Measure()).value is not None for arm in arms)

    grid = [list(filter(has_values, row)) for row in (PAPER_PER_PROMPT, PAPER_ACROSS_PROMPTS)]
    if not (grid := [row for row in grid if row]):
        return None
    figure = Figure(figsize=(10, len(grid) * (0.8 + 0.35 * len(arms))), layout="constrained")
    panels = figure.subplots(len(grid), max(map(len, grid)), sharey=True, squeeze=False)
    for metrics, row in zip(grid, panels, strict=True):
        for metric, axes in zip(metrics, row, strict=False):
            measures = {arm: scores.sets[arm][metric] for arm in arms}
            _panel(axes, measures, colours | {HUMAN: GREY}, metric in PAPER_PER_PROMPT)
            axes.set_title(METRICS[metric].label)
        for axes in row[len(metrics) :]:
            axes.remove()
    return figure


def _panel(
    axes: Axes, measures: Mapping[str, Measure], colours: Mapping[str, str], with_prompts: bool
) -> None:
    for row, (arm, measure) in enumerate(measures.items()):
        if (value := measure.value) is None:
            continue
        spread = measure.spread or 0
        low, high = measure.interval or (value - spread, value + spread)
        if with_prompts:
            prompts = list(measure.per_prompt.values())
            axes.plot(prompts, [row] * len(prompts), "|", color=colours[arm], alpha=0.35)
        axes.plot([low, high], [row, row], color=colours[arm], linewidth=2)
        axes.plot(value, row, "o", color=colours[arm], markeredgecolor="white", markersize=8)
    axes.set_yticks(range(len(measures)), list(measures))
    axes.set_ylim(len(measures) - 0.5, -0.5)
    axes.grid(axis="x", color="#e5e5e5")
