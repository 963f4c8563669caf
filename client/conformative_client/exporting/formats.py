"""Rows as JSONL, Parquet or CSV."""

import csv
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from conformative_client.exporting.rows import ChatRows, Shape
from conformative_client.exporting.selection import Row
from conformative_client.spreadsheet import guarded


def write_jsonl(path: Path, rows: Shape) -> None:
    def write(lines: Iterable[Row]) -> None:
        with path.open("wb") as file:
            file.writelines(to_json(row) + b"\n" for row in lines)

    if not isinstance(rows, ChatRows):  # Only a trainer needs one type for each column.
        return write(rows)
    from conformative_client.exporting.schema import drafts

    for _, batches in drafts(rows):
        write(row for batch, _ in batches for row in batch)


def write_parquet(path: Path, rows: Shape) -> None:
    from pyarrow.parquet import ParquetWriter

    from conformative_client.exporting.schema import drafts

    for schema, batches in drafts(rows):
        with ParquetWriter(path, schema) as file:
            for _, table in batches:
                file.write_table(table)


def write_csv(path: Path, rows: Shape) -> None:
    def cell(value: Any) -> Any:
        if isinstance(value, str):
            return guarded(value)
        return json.dumps(value, ensure_ascii=False) if isinstance(value, dict | list) else value

    # Excel takes a file for UTF-8 only when it starts with a byte-order mark.
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        table = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        table.writerow(map(cell, rows.columns))
        table.writerows([cell(row.get(name)) for name in rows.columns] for row in rows)


WRITERS = {".jsonl": write_jsonl, ".parquet": write_parquet, ".csv": write_csv}
