"""The report of a study: for each experiment its conclusion, its differences and its tests."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from conformative_eval.report.figures import difference_panels, mean_panels, save_figure
from conformative_eval.report.page import Section, write_page
from conformative_eval.report.tables import Table, measures_table, scores_table, tests_table
from conformative_eval.scoring.catalogue import PAPER_ACROSS_PROMPTS, PAPER_PER_PROMPT
from conformative_eval.study.conclusion import conclude
from conformative_eval.study.results import Results
from conformative_eval.study.spec import HUMAN
from conformative_eval.texts import Text

DIFFERENCES = (
    "A row with two names shows the first less the second, prompt by prompt: the dot is the mean, "
    "the bar its 95% interval, and each tick one prompt. A filled blue dot is a clear difference. "
    "A hollow one could be chance. Each test is stricter when there are many, so a dot can "
    "be hollow although its interval misses zero."
)


def write_report(results: Results, texts: Mapping[str, Sequence[Text]], out: Path) -> Path:
    scores, sections = results.scores, []
    for key, found in results.experiments.items():
        arms = list(dict.fromkeys([*found.arms, *[HUMAN] * (HUMAN in scores.sets)]))
        means = mean_panels(arms, (*PAPER_PER_PROMPT, *PAPER_ACROSS_PROMPTS), scores)
        differences = difference_panels([*found.diversity, *found.quality], scores)
        save_figure(means, out, key)
        save_figure(differences, out, f"{key}-differences")
        tested = {panel.meaning for panel in differences}
        families = {
            "Tests of variety": found.diversity,
            "Tests of variety at equal lengths": found.length_matched,
            "Tests of quality": found.quality,
        }
        section = Section(
            found.title,
            conclude(found, results),
            caption=DIFFERENCES if differences else "",
            panels=[*differences, *(panel for panel in means if panel.meaning not in tested)],
            folded=[tests_table(title, family) for title, family in families.items() if family],
        )
        sections.append(section)
    sections.append(Section("All scores", tables=list(_summary_tables(results))))
    return write_page(results, results, sections, texts, out)


def terminal_report(results: Results) -> str:
    experiments = results.experiments.values()
    tests = [tests_table(found.title, found.diversity) for found in experiments if found.diversity]
    ends = []
    for found in experiments:
        summary, remarks = conclude(found, results)
        ends += [found.title, summary, *(f"- {remark}" for remark in remarks), ""]
    return "\n".join(map(str, [*_summary_tables(results, intervals=False), *tests, *ends]))


def _summary_tables(results: Results, intervals: bool = True) -> Iterator[Table]:
    yield scores_table(results.scores, intervals)
    if results.length_matched:
        title = "Scores with the arms cut to equal lengths"
        yield measures_table(title, results.length_matched.sets, (), intervals)
    if results.gap_closed:
        title = "Share of the gap closed (0 is the instruct model, 1 the base)"
        yield measures_table(title, results.gap_closed, (), intervals=True)
