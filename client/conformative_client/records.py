"""Rows of a JSONL, JSON, CSV, TSV or plain-text file, each with the line that it starts on."""

import csv
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from conformative import UserError

_HEADER_SEARCH_LINES = 30  # room for a title and export details above a table
_MAX_CELL_CHARS = 2**31 - 1  # the csv module's own limit is shorter than a long story
_NO_SEPARATOR = "\x1f"
_SPACE = re.compile(r"\s*")

_Rows = Iterator[tuple[int, Any]]


class Record(NamedTuple):
    path: Path
    line: int
    fields: dict[str, Any]

    @property
    def place(self) -> str:
        return f"{self.path}:{self.line}"

    def error(self, problem: str) -> UserError:
        return UserError(f"{self.place}: {problem}")


class _NoColumn(Exception):
    """Holds a line's number and the names found on it."""


def read_records(
    path: Path | str, columns: Sequence[str], optional: Sequence[str] = (), remedy: str = ""
) -> Iterator[Record]:
    """Stream the rows of a UTF-8 file, whose extension gives its format. Empty rows are skipped.

    Every row has at least one of `columns`; a line of plain text, or a bare JSON string, fills
    the first. Names in `columns` and `optional` match in any letter case and with spaces for
    underscores, come back as spelled here, and have their text in Unicode NFC. Table cells and
    plain lines are stripped strings; JSON values keep their types and spaces. Only a JSON array is
    held in memory whole. `remedy` ends the message about a missing column.
    """
    path = Path(path)
    known = {_folded(name): name for name in (*columns, *optional)}
    try:
        with path.open(encoding="utf-8-sig") as file:
            for line, row in _rows(path, file, columns):
                record = Record(path, line, {})
                _fill(record, {columns[0]: row} if isinstance(row, str) else row, known)
                if not any(name in record.fields for name in columns):
                    raise _NoColumn(line, record.fields)
                yield record
    except _NoColumn as error:
        line, found = error.args
        raise UserError(f"{path}:{line}: {no_column(columns[0], found, remedy)}") from None
    except UnicodeDecodeError:
        raise UserError(f"{path}: this is not UTF-8 text. Save it as UTF-8.") from None


def _rows(path: Path, file: TextIO, columns: Sequence[str]) -> _Rows:
    match path.suffix.lower():
        case ".csv" | ".tsv":
            return _table_rows(path, file, columns)
        case ".json" | ".jsonl" | ".ndjson":
            return _json_rows(path, file)
        case ".txt":
            return ((line, text.strip()) for line, text in enumerate(file, 1) if text.strip())
    raise UserError(f"{path}: unknown file type. Use .jsonl, .json, .csv, .tsv or .txt.")


def _fill(record: Record, row: Any, known: dict[str, str]) -> None:
    if not isinstance(row, dict):
        raise record.error(f"expected a JSON object, found {json.dumps(row)[:40]}.")
    for key, value in row.items():
        name = known.get(_folded(key))
        if name in record.fields:
            raise record.error(f'two fields are named "{name}". Rename one.')
        if name and isinstance(value, str):
            value = unicodedata.normalize("NFC", value)
        record.fields[name or key] = value


def _folded(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().casefold())


def no_column(column: str, found: Iterable[str], remedy: str) -> str:
    names = ", ".join(name[:40] for name in found) or "nothing"
    return f'no "{column}" field (found: {names}). Rename the right one to "{column}"{remedy}.'


def _json_rows(path: Path, file: TextIO) -> _Rows:
    """One value a line, or else one document: people swap the two extensions."""
    first = next((text.strip() for text in file if text.strip()), "")
    file.seek(0)
    line = 1
    try:
        if first.startswith("[") or first == "{":
            yield from _document_rows(file.read())
        else:
            for line, text in enumerate(file, 1):
                if text.strip():
                    yield line, json.loads(text.rstrip())
    except json.JSONDecodeError as error:
        raise UserError(
            f"{path}:{line + error.lineno - 1}: not valid JSON at column {error.colno} "
            f"({error.msg}). JSON allows no comments, code fences or trailing commas."
        ) from None


def _document_rows(text: str) -> _Rows:
    """The items of an array, or a lone object."""
    document = json.loads(text)
    is_array = isinstance(document, list)
    decoder, line, start, end = json.JSONDecoder(), 1, 0, text.index("[") + 1 if is_array else 0
    # The parser keeps no positions, so walk the items again to find their lines.
    for item in document if is_array else [document]:
        previous, start = start, _skip_space(text, end)
        line += text.count("\n", previous, start)
        end = _skip_space(text, decoder.raw_decode(text, start)[1]) + 1
        yield line, item


def _skip_space(text: str, position: int) -> int:
    space = _SPACE.match(text, position)
    return space.end() if space else position


def _table_rows(path: Path, file: TextIO, columns: Sequence[str]) -> _Rows:
    csv.field_size_limit(_MAX_CELL_CHARS)
    top = list(islice(file, _HEADER_SEARCH_LINES))
    if not any(text.strip() for text in top):
        return
    header_line, delimiter, header = _find_header(path, top, columns)
    if repeated := [name for name, count in Counter(header).items() if name and count > 1]:
        raise UserError(f'{path}:{header_line}: two columns are named "{repeated[0]}". Rename one.')
    file.seek(0)
    below = islice(file, header_line, None)
    # Strict, or one stray quote would swallow the rows after it without a word.
    reader = csv.reader(below, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = header_line + 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row] + [""] * (len(header) - len(row))
            if any(cells[len(header) :]):
                raise csv.Error(f"{len(row)} cells under {len(header)} column names")
            if "".join(cells) not in ("", "```"):  # the end of a fence, if pasted from a chat
                yield line, {name: cell for name, cell in zip(header, cells, strict=False) if name}
            line = header_line + reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{path}:{line}: {error}. Put a cell that holds the separator or a quote inside "
            "double quotes, and double the quotes in it."
        ) from None


def _find_header(path: Path, top: list[str], columns: Sequence[str]) -> tuple[int, str, list[str]]:
    """The first line that, under some separator, has one of `columns` as a cell."""
    wanted = set(map(_folded, columns))
    delimiters = "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"
    widest: tuple[int, list[str]] = (1, [])
    alone = None
    for line, text in enumerate(top, 1):
        for delimiter in delimiters:
            row = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])
            cells = [cell.strip() for cell in row]
            if wanted & set(map(_folded, cells)):
                if len(cells) == 1:  # a title, if a wider header follows
                    alone = alone or (line, _NO_SEPARATOR, cells)
                    wanted = {_folded(columns[0])}
                    break
                while not cells[-1]:
                    cells.pop()
                return line, delimiter, cells
            names = [cell for cell in cells if cell]
            if len(names) > len(widest[1]) and (len(widest[1]) < 2 or line == widest[0]):
                widest = (line, names)
    if alone:  # one column has no separator, so its commas are text
        return alone
    raise _NoColumn(*widest)
