"""CSV, TSV and plain text."""

import csv
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

from conformative import UserError
from conformative_client.containers.header import (
    SEARCH_ROWS,
    Columns,
    Header,
    Rows,
    find_header,
    folded,
)
from conformative_client.containers.text import file_type, open_file, sheet_encoding
from conformative_client.spreadsheet import is_export, unguarded

_MAX_CELL_CHARS = 2**31 - 1  # the csv module's own limit is shorter than a long story
_NO_SEPARATOR = "\x1f"


def delimited_rows(path: Path, columns: Columns) -> Rows:
    with open_file(path, sheet_encoding(path)) as file:
        yield from _table(path, file, columns, "\t,;|" if file_type(path) == ".tsv" else ",;\t|")


def text_rows(path: Path, columns: Columns) -> Rows:
    """A text on each line, unless there is a header: Excel saves sheets as .txt too."""
    with open_file(path, sheet_encoding(path)) as file:
        lines = chain(top := list(islice(file, SEARCH_ROWS)), file)
        headers = [*top[:1], *(text for text in top if "\t" in text)]
        names = {folded(cell) for text in headers for cell in text.split("\t")}
        if names.intersection(map(folded, columns.wanted)):
            yield from _table(path, lines, columns, "\t")
        else:
            yield from ((line, text.strip()) for line, text in enumerate(lines, 1) if text.strip())


def _table(path: Path, lines: Iterator[str], columns: Columns, separators: str) -> Rows:
    csv.field_size_limit(_MAX_CELL_CHARS)
    top = list(islice(lines, SEARCH_ROWS))
    if not any(text.strip() for text in top):
        return
    header = find_header(path, _readings(top, separators), columns)
    width, exact = len(header.names), is_export(header.names)
    # A writer that quotes even the header leaves no quote astray.
    all_quoted = top[header.line - 1].startswith('"')
    # Strict, or a quote that is never closed would swallow the rows after it without a word.
    below = chain(top[header.line :], lines)
    reader = csv.reader(below, delimiter=header.separator, skipinitialspace=True, strict=True)
    line = header.line + 1
    try:
        for row in reader:
            cells = list(map(unguarded if exact else _tidy, row)) + [""] * (width - len(row))
            if any(cells[width:]):
                raise csv.Error(f"{len(row)} cells under {width} column names")
            last_line = header.line + reader.line_num
            if last_line > line and not all_quoted and _holds_rows(cells[:width], header.separator):
                raise UserError(
                    f"{path}:{line}: a quote opens here and closes on line {last_line}, around "
                    "what look like rows. If they are, quote both cells and double the quotes in "
                    "them. If it is one cell, put the header's names in quotes."
                )
            if "".join(cells) not in ("", "```"):  # the end of a fence, if pasted from a chat
                yield line, header.fields(cells)
            line = last_line + 1
    except csv.Error as error:
        raise UserError(
            f"{path}:{line}: {error}. Put a cell that holds the separator or a quote inside "
            "double quotes, and double the quotes in it."
        ) from None


def _readings(top: list[str], separators: str) -> Iterable[Header]:
    for line, text in enumerate(top, 1):
        for separator in separators:
            row = next(csv.reader([text], delimiter=separator, skipinitialspace=True), [])
            # One column has no separator, so its commas are text.
            names = [cell.strip() for cell in row]
            yield Header(line, names, separator if len(names) > 1 else _NO_SEPARATOR)


def _tidy(cell: str) -> str:
    return cell.strip().replace("\r\n", "\n").replace("\r", "\n")


def _holds_rows(cells: list[str], separator: str) -> bool:
    """Whether each line of a row would be a whole row by itself, were its quotes mere text."""
    lines = [text for text in separator.join(cells).split("\n") if text.strip()]
    # Prose has a space after its commas, and indented code has nothing before its tabs.
    rows = [text.replace(f"{separator} ", " ").split(separator) for text in lines]
    return len(rows) > 1 < len(cells) and all(len(row) == len(cells) and row[0] for row in rows)
