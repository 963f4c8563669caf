"""Rows out of whatever holds them. A heavy library is imported only for its own format."""

import os
import re
from itertools import chain, islice
from pathlib import Path
from typing import Any

from conformative import UserError
from conformative_client.containers.delimited import delimited_rows, text_rows
from conformative_client.containers.header import Columns, Rows
from conformative_client.containers.json_files import json_rows
from conformative_client.containers.tables import data_set_rows, items, memory_rows, parquet_rows
from conformative_client.containers.text import COMPRESSED, file_type
from conformative_client.containers.workbook import workbook_rows
from conformative_client.notices import notify
from conformative_client.run import MANIFEST, Run

Source = Any  # a path, a data set's name, a `Run`, a table, or an iterable of rows
IN_MEMORY = "table"  # the name of a source that has none

_TEXT = {
    **dict.fromkeys((".jsonl", ".json", ".ndjson"), json_rows),
    **dict.fromkeys((".csv", ".tsv"), delimited_rows),
    ".txt": text_rows,
}
_TYPES = (*_TEXT, ".parquet", ".xlsx")
_DATA_SET = re.compile(r"\w[\w.-]{0,95}/[\w.-]{1,96}(:[^/]+)?")


def name_of(source: Source) -> str:
    if isinstance(source, Run):
        return str(source.path)
    return os.fspath(source) if isinstance(source, str | os.PathLike) else IN_MEMORY


def as_run(source: Source) -> Run | None:
    # Here and below, `Path`'s own tests would raise on a prompt that was given as a path.
    if isinstance(source, str | os.PathLike) and os.path.exists(Path(source, MANIFEST)):  # noqa: PTH110
        return Run(Path(source))
    return source if isinstance(source, Run) else None


def names_a_data_set(name: str, folder: Path = Path()) -> bool:
    """Whether it is OWNER/NAME or OWNER/NAME:SUBSET, and no mistyped path below `folder`."""
    if not _DATA_SET.fullmatch(name) or file_type(Path(name)) in _TYPES:
        return False
    return not (folder / name).parent.exists()


def peeked(source: Source, split: str | None = None) -> tuple[Any, Source]:
    """The first row of what is in memory, or else None, and the source with that row still in."""
    if isinstance(source, str | os.PathLike | Run):
        return None, source
    rest = iter(items(source, split))
    first = list(islice(rest, 1))
    return next(iter(first), None), chain(first, rest)


def rows(source: Source, columns: Columns, split: str | None) -> Rows:
    if run := as_run(source):
        _ = run.manifest  # refuses what is no run folder
        return enumerate((sample.model_dump() for sample in run.samples()), 1)
    if not isinstance(source, str | os.PathLike):
        return memory_rows(source, split)
    name, path = os.fspath(source), Path(source)
    if os.path.isdir(name):  # noqa: PTH112
        return data_set_rows(name, None, split)
    if names_a_data_set(name):
        name, _, subset = name.partition(":")
        return data_set_rows(name, subset or None, split)
    if not os.path.exists(name):  # noqa: PTH110
        raise UserError(f"{name:.200}: there is no such file or folder.")
    if path.suffix.lower() == ".xlsx":
        return workbook_rows(path, columns, split)
    if split:
        notify(f'{path} has no splits, so all of it is read, and not only "{split}".')
    if path.suffix.lower() == ".parquet":
        return parquet_rows(path)
    if file_type(path) in _TEXT:
        return _TEXT[file_type(path)](path, columns)
    raise UserError(
        f"{path}: unknown file type. Use .parquet, .xlsx, or {', '.join(_TEXT)}, which may be "
        f"compressed ({', '.join(COMPRESSED)})."
    )
