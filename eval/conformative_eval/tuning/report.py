"""The recommendation, and the sweep and the held-out prompts behind it."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from conformative_eval.report.figures import difference_panels, save_figure
from conformative_eval.report.page import Section, write_page
from conformative_eval.report.study import DIFFERENCES
from conformative_eval.report.tables import Table, cell, measures_table, scores_table, tests_table
from conformative_eval.scoring.meanings import MEANINGS
from conformative_eval.study.conclusion import Conclusion
from conformative_eval.study.goal import Goal
from conformative_eval.texts import Text
from conformative_eval.tuning.frontier import frontier_panels
from conformative_eval.tuning.grid import BASELINE
from conformative_eval.tuning.stages import Tuning

_CAPTION = (
    "Each point is a setting, and its number is its row in the table below. Further right is more "
    "varied, and further up is better. A setting in the grey area loses more than is allowed. Pale "
    "lines follow plain sampling as its temperature rises. The finalists, the best mix and the "
    "best plain setting, are tried again on prompts that were held out."
)


def write_tuning(tuning: Tuning, texts: Mapping[str, Sequence[Text]], out: Path) -> Path:
    save_figure(panels := frontier_panels(tuning), out, "frontier")
    summary, *remarks = tuning.verdict
    sections = [
        Section("Recommendation", Conclusion(summary, remarks), _snippets(tuning)),
        Section("All settings", caption=_CAPTION, panels=panels, tables=[_sweep_table(tuning)]),
    ]
    if held := tuning.held_out:
        quality = [c for found in held.experiments.values() for c in found.quality]
        section = Section(
            "Held-out prompts",
            caption=DIFFERENCES,
            panels=difference_panels([*tuning.tests, *quality], held.scores),
            folded=[tests_table("Tests of variety", tuning.tests), scores_table(held.scores)],
        )
        sections.append(section)
    if tuning.refusals:
        table = measures_table("Share of replies", tuning.refusals.scores.sets, (), intervals=True)
        sections.append(Section("Refusals", tables=[table]))
    first = (BASELINE, tuning.recommended, *tuning.finalists, *tuning.closest)
    return write_page(tuning, tuning.sweep, sections, {n: texts[n] for n in (*first, *texts)}, out)


def terminal_summary(tuning: Tuning) -> str:
    flags, body = _snippets(tuning).values()
    table = str(_sweep_table(tuning))
    return "\n".join([table, *tuning.verdict, f"flags: {flags}", f"body: {body}"])


def _snippets(tuning: Tuning) -> dict[str, str]:
    body = json.dumps(tuning.body, ensure_ascii=False)
    return {"As flags of conformative generate": tuning.flags, "In a request's body": body}


def _sweep_table(tuning: Tuning) -> Table:
    scores, goal = tuning.sweep.scores, Goal(BASELINE, tuning.diversity, tuning.max_loss)
    whole = scores_table(scores)
    metrics = sorted((row[0] for row in whole.rows), key=lambda metric: metric != goal.diversity)

    def outcome(name: str) -> str:
        if name == tuning.recommended:
            return "recommended"
        if breaches := goal.breaches(scores, name):
            return f"fails {' and '.join(breaches)}"
        return "finalist" if name in tuning.finalists else ""

    rows = [
        [f"{row}. {name}", outcome(name), *(cell(scores.sets[name][m], False) for m in metrics)]
        for row, name in enumerate(tuning.families, 1)
    ]
    allowed = ", ".join(f"{metric} {loss:g}" for metric, loss in tuning.max_loss.items())
    notes = [f"Row 1 is your settings. The loss allowed against it: {allowed}.", *whole.notes]
    terms = {metric: MEANINGS[metric].text for metric in metrics}
    return Table(whole.title, ["setting", "outcome", *metrics], rows, notes, terms)
