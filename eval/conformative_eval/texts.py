"""What gets scored: texts with their prompts, from a run folder or any table."""

import re
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from conformative import UserError
from conformative_client import Record, Run, read_records

_WORD = re.compile(r"\S+")


class Text(NamedTuple):
    prompt: str
    text: str  # with its incipit
    incipit: str = ""
    ended: bool | None = None  # by itself, before the token limit; None when not known


def read_texts(path: Path | str) -> list[Text]:
    """Read a run folder, or a table with `prompt` and `text` (or `story`)."""
    if Path(path).is_dir():
        texts = run_texts(Run(path))
    else:
        records = read_records(path, ("text", "story"), ("prompt", "incipit", "finish_reason"))
        texts = [_parse(record) for record in records]
    if not texts:
        raise UserError(f"{path}: there are no texts in it.")
    return texts


def run_texts(run: Run, n: int | None = None) -> list[Text]:
    """Each prompt's first `n` samples, in an order that does not depend on when they arrived."""
    n = n or run.manifest.n
    by_place = {
        (id_order(s.prompt_id), s.index): Text(
            s.prompt, s.text, s.incipit, s.finish_reason != "length"
        )
        for s in run.samples()
        if s.index < n
    }
    return [by_place[place] for place in sorted(by_place)]


def id_order(prompt_id: str) -> tuple[int, str]:
    """Sorts "2" before "10"."""
    return len(prompt_id), prompt_id


def prompt_key(prompt: str) -> str:
    """Prompts that differ only in white space are one prompt."""
    return " ".join(prompt.split())


def first_words(text: Text, count: int) -> Text:
    beyond = next(islice(_WORD.finditer(text.text), count, None), None)
    return text._replace(text=text.text[: beyond.start()].rstrip()) if beyond else text


def text_field(record: Record, *names: str) -> str:
    """The first of `names` that the row has. A null is an empty text."""
    name = next((name for name in names if name in record.fields), None)
    if name is None:
        found = ", ".join(record.fields)
        raise record.error(f'no "{names[0]}" field (found: {found}). Rename the right one.')
    value = record.fields[name]
    if isinstance(value, dict | list | bool):
        raise record.error(f'"{name}" must be text, but is {value!r:.40}.')
    return "" if value is None else str(value).encode(errors="replace").decode()


def _parse(record: Record) -> Text:
    prompt, text = text_field(record, "prompt"), text_field(record, "text", "story")
    if not prompt.strip():
        raise record.error('"prompt" is empty. Fill it in on every row, since it groups the texts.')
    incipit = str(record.fields.get("incipit") or "")
    reason = str(record.fields.get("finish_reason") or "").casefold()
    ended = reason not in ("length", "max_tokens") if reason else None
    return Text(prompt, text, incipit if text.startswith(incipit) else "", ended)
