"""One HTML file with everything in it, beside the same results as JSON."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import Environment, PackageLoader
from pydantic import BaseModel

from conformative_client.writer import replacing
from conformative_eval.report.figures import Panel
from conformative_eval.report.tables import Table
from conformative_eval.scoring.design import by_prompt
from conformative_eval.scoring.meanings import MEANINGS, Meaning
from conformative_eval.study.conclusion import Conclusion
from conformative_eval.study.results import Results
from conformative_eval.texts import Text

_READER_PROMPTS, _READER_TEXTS = 60, 10  # keep the file to a few megabytes an arm


class Section(NamedTuple):
    title: str
    conclusion: Conclusion | None = None
    snippets: Mapping[str, str] = {}  # to paste, by what they are for
    caption: str = ""
    panels: Sequence[Panel] = ()
    tables: Sequence[Table] = ()
    folded: Sequence[Table] = ()  # shown on request

    @property
    def meanings(self) -> list[Meaning]:
        """Of the measures that the conclusion names."""
        summary, remarks = self.conclusion or ("", [])
        told = " ".join([summary, *remarks])
        return [m for m in MEANINGS.values() if re.search(rf"\b{m.title}\b", told)]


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
