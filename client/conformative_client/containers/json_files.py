"""JSON Lines and JSON."""

import json
import re
from itertools import chain
from pathlib import Path

from conformative import UserError
from conformative_client.containers.header import Columns, Rows
from conformative_client.containers.text import json_encoding, open_file
from conformative_client.values import parse_json, parse_json_at

_NOT_SPACE = re.compile(r"\S|\Z")


def json_rows(path: Path, _: Columns) -> Rows:
    """One value a line, or else a document: people swap the two extensions."""
    with open_file(path, json_encoding(path)) as file:
        lines = ((line, text) for line, text in enumerate(file, 1) if not text.isspace())
        line, first = next(lines, (1, ""))
        try:
            if first.lstrip().startswith("[") or first.strip() == "{":
                yield from _document_rows(first + file.read(), line)
            elif first:
                for line, text in chain([(line, first)], lines):  # noqa: B020
                    yield line, parse_json(text)
        except json.JSONDecodeError as error:
            hint = " JSON allows no comments, code fences or trailing commas."
            raise UserError(
                f"{path}:{line + error.lineno - 1}: not valid JSON at column {error.colno} "
                f"({error.msg}).{hint * error.msg.startswith('Ex')}"
            ) from None


def _document_rows(text: str, line: int) -> Rows:
    """The items of an array, or objects one after another. Only the text is held whole."""

    def skip_space(position: int) -> int:
        return next(_NOT_SPACE.finditer(text, position)).start()

    counted, start = 0, skip_space(0)
    if is_array := text.startswith("[", start):
        start = skip_space(start + 1)
    more = not (is_array and text.startswith("]", start))
    while more:
        item, end = parse_json_at(text, start)
        line, counted = line + text.count("\n", counted, start), start
        yield line, item
        start = skip_space(end)
        more = text.startswith(",", start) if is_array else start < len(text)
        if more and is_array:
            start = skip_space(start + 1)
    if is_array and text[start:].rstrip() != "]":
        raise json.JSONDecodeError("Expecting a comma, or the end of one array", text, start)
