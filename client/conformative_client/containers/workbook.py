"""Excel workbooks."""

import warnings
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

from conformative import UserError
from conformative_client.containers.header import (
    SEARCH_ROWS,
    Columns,
    Header,
    NoColumn,
    Rows,
    find_header,
)
from conformative_client.values import plain


def workbook_rows(path: Path, columns: Columns, sheet_name: str | None) -> Rows:
    from openpyxl import load_workbook

    try:
        with warnings.catch_warnings(action="ignore"):  # about styles, which we do not read
            book = load_workbook(path, read_only=True, data_only=True)
        with closing(book):
            name, header = _choose_sheet(path, book, columns, sheet_name)
            for line, cells in islice(_cells(book[name]), header.line, None):
                if any(cell not in ("", None) for cell in cells):
                    yield line, header.fields(cells + [""] * len(header.names))
    except UserError:
        raise
    except Exception as error:  # the archive, its XML and the library each have their own
        raise UserError(f"{path}: not a readable workbook ({error}). Save it again.") from None


def _choose_sheet(path: Path, book: Any, columns: Columns, name: str | None) -> tuple[str, Header]:
    """The sheet that is named, or the only visible one with a wanted column."""
    visible = [sheet.title for sheet in book.worksheets if sheet.sheet_state == "visible"]
    if name and name not in book.sheetnames:
        raise UserError(f'{path}: no sheet "{name}". Choose with --split: {", ".join(visible)}.')
    headers, misses = {}, []
    for title in [name] if name else visible:
        top = islice(_cells(book[title]), SEARCH_ROWS)
        readings = (Header(n, ["" if c is None else str(c) for c in cells]) for n, cells in top)
        try:
            headers[title] = find_header(path, readings, columns)
        except NoColumn as miss:
            misses.append(miss)
    if len(headers) > 1:
        raise UserError(f"{path}: several sheets fit. Choose with --split: {', '.join(headers)}.")
    if not headers:
        raise misses[0]
    return headers.popitem()


def _cells(sheet: Any) -> Iterator[tuple[int, list[Any]]]:
    from openpyxl.utils.escape import unescape

    def value_of(cell: Any) -> Any:
        if cell.data_type == "e":  # #N/A and its like
            return None
        if cell.value is None or isinstance(cell.value, str):
            return unescape(cell.value or "").strip()
        return plain(cell.value)

    sheet.reset_dimensions()  # some writers state too few rows
    return enumerate((list(map(value_of, row)) for row in sheet.iter_rows()), 1)
