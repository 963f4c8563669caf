"""One HTML file with everything in it, beside the same results as JSON, PNG and PDF."""

import base64
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
from jinja2 import Environment, PackageLoader
from matplotlib.figure import Figure
from pydantic import BaseModel

from conformative_client.writer import replacing
from conformative_eval.report.figures import STYLE, experiment_figure
from conformative_eval.report.tables import Table, summary_tables, tests_table
from conformative_eval.scoring.design import by_prompt
from conformative_eval.study.results import Results
from conformative_eval.texts import Text

_READER_PROMPTS, _READER_TEXTS = 60, 10  # keep the file to a few megabytes an arm
_CAPTION = (
    "Means with 95% intervals from resampling prompts; for MAUVE, one standard deviation over "
    "seeds. Ticks are single prompts. The tests are paired by prompt, so they can be clear where "
    "intervals overlap."
)


class Section(NamedTuple):
    title: str
    tables: Sequence[Table] = ()
    image: str | None = None  # a PNG in base64
    caption: str = ""
    paragraphs: Sequence[str] = ()
    snippets: Sequence[str] = ()  # to paste


def write_report(results: Results, texts: Mapping[str, Sequence[Text]], out: Path) -> Path:
    sections = []
    for key, found in results.experiments.items():
        families = {
            "Diversity": found.diversity,
            "Diversity at equal lengths": found.length_matched,
            "Quality": found.quality,
        }
        tables = [tests_table(title, family) for title, family in families.items() if family]
        with matplotlib.rc_context(STYLE):
            figure = experiment_figure(results.scores, found.arms)
            image = save_figure(figure, out, key) if figure else None
        sections.append(Section(found.title, tables, image, _CAPTION))
    sections.append(Section("All scores", list(summary_tables(results))))
    return write_page(results, results, sections, texts, out)


def save_figure(figure: Figure, out: Path, name: str) -> str:
    stem = re.sub(r"[^\w-]", "_", name)
    (out / "figures").mkdir(parents=True, exist_ok=True)
    for suffix in ("pdf", "png"):
        figure.savefig(path := out / "figures" / f"{stem}.{suffix}")
    return base64.b64encode(path.read_bytes()).decode()


def write_page(
    document: BaseModel,
    results: Results,
    sections: Sequence[Section],
    texts: Mapping[str, Sequence[Text]],
    out: Path,
) -> Path:
    """`document` goes to report.json; `results` gives the page its heading and settings."""
    templates = Environment(loader=PackageLoader(__package__, "."), autoescape=True)
    page = templates.get_template("page.html").render(
        results=results, sections=sections, settings=_settings(results), reader=_reader(texts)
    )
    out.mkdir(parents=True, exist_ok=True)
    for name, content in {"json": document.model_dump_json(indent=1), "html": page}.items():
        with replacing(out / f"report.{name}") as draft:
            draft.write_text(content, encoding="utf-8")
    return out / "report.html"


def _settings(results: Results) -> dict[str, str]:
    return {arm: json.dumps(s, indent=2, ensure_ascii=False) for arm, s in results.settings.items()}


def _reader(sets: Mapping[str, Sequence[Text]]) -> dict[str, Any]:
    """For each prompt and arm, some texts as their incipit and the rest."""
    rows = {name: by_prompt(texts) for name, texts in sets.items()}

    def some(name: str, prompt: str) -> list[tuple[str, str]]:
        texts = (sets[name][row] for row in rows[name].get(prompt, [])[:_READER_TEXTS])
        return [(text.incipit, text.text[len(text.incipit) :]) for text in texts]

    prompts = list(next(iter(rows.values())))[:_READER_PROMPTS]
    stories = [[some(name, prompt) for name in sets] for prompt in prompts]
    return {"arms": list(sets), "prompts": prompts, "stories": stories}
