"""The one reader: rows from any container, with their names matched and their places known."""

import sys
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from conformative import UserError
from conformative_client.containers import Source, name_of, rows
from conformative_client.containers.header import Columns, NoColumn, folded
from conformative_client.spreadsheet import is_export
from conformative_client.values import is_missing


class Record(NamedTuple):
    path: Path  # or the name of a data set, or "table"
    line: int  # or the row's number, from 1
    fields: dict[str, Any]

    @property
    def place(self) -> str:
        return f"{self.path}:{self.line}"

    def error(self, problem: str) -> UserError:
        return UserError(f"{self.place}: {problem}")

    def present(self, names: Iterable[str]) -> list[str]:
        """The fields called `names` that hold a value, or else the first that is there at all."""
        spelled = {folded(key): key for key in self.fields}
        there = [spelled[name] for name in names if name in spelled]
        return [name for name in there if not is_missing(self.fields[name])] or there[:1]

    def text(self, name: str) -> str:
        """The field as text, which is empty if it is missing."""
        value = self.fields.get(name)
        if isinstance(value, str):
            return value
        if is_missing(value):
            return ""
        if isinstance(value, bool) or not isinstance(value, int | float):
            raise self.error(f'"{name}" must be text, but is {value!r:.40}.')
        return str(value).removesuffix(".0")  # one gap makes pandas hold whole numbers as floats


def read_records(
    path: Source,
    columns: Sequence[str],
    optional: Sequence[str] = (),
    remedy: str = "",
    *,
    aliases: Sequence[str] = (),
    split: str | None = None,
) -> Iterator[Record]:
    """Stream the rows of a file, folder, data set or table. Empty rows are skipped.

    Every row has one of `columns` or `aliases`; a row that is a bare text or list fills the first
    column. Names match in any letter case and with spaces for underscores. Those in `columns` and
    `optional` come back as spelled there, and have their text in Unicode NFC. The cells of a sheet
    and plain lines are stripped; other values keep their spaces. `remedy` ends the message about a
    missing column. `split` chooses a data set's split or a workbook's sheet.
    """
    place, wanted = Path(name_of(path)), set(columns)
    known = {folded(name): name for name in reversed((*columns, *optional))}
    try:
        for line, row in rows(path, Columns((*columns, *aliases), optional), split):
            record = Record(place, line, {})
            if isinstance(row, str | list | None):
                row = {columns[0]: row}
            elif not isinstance(row, dict):
                raise record.error(f"expected a JSON object, found {row!r:.40}.")
            if all(value is None for value in row.values()):
                continue
            _fill(record, row, known)
            if wanted.isdisjoint(record.fields) and not record.present(aliases):
                raise NoColumn(line, record.fields)
            yield record
    except NoColumn as error:
        line, found = error.args
        raise UserError(f"{place}:{line}: {no_column(columns[0], found, remedy)}") from None


def no_column(column: str, found: Iterable[str], remedy: str) -> str:
    names = ", ".join(name[:40] for name in found) or "nothing"
    return f'no "{column}" field (found: {names}). Rename the right one to "{column}"{remedy}.'


def _fill(record: Record, row: dict[str, Any], known: dict[str, str]) -> None:
    for key, value in row.items():
        name = known.get(folded(key))
        if name in record.fields:
            if not is_export(row):
                raise record.error(f'two fields are named "{name}". Rename one.')
            name = None  # the user's own column, which follows the sample's
        if name and isinstance(value, str):
            value = unicodedata.normalize("NFC", value)
        record.fields[name or sys.intern(key)] = value  # so that all rows share one copy
