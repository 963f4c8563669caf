"""One type for each column, as Parquet and the `datasets` library need."""

import json
from collections.abc import Iterable, Iterator
from itertools import batched
from typing import Any

import pyarrow as pa

from conformative_client.exporting.rows import Shape
from conformative_client.exporting.selection import Row
from conformative_client.notices import notify

_BATCH_ROWS = 2048

Batch = tuple[tuple[Row, ...], pa.Table]  # the same rows twice


def drafts(rows: Shape) -> Iterator[tuple[pa.Schema, Iterator[Batch]]]:
    """Passes over the rows, of which the last is whole. Write each in place of the one before.

    The first rows mostly settle the types, and then there is only one pass.
    """
    types = _Types(rows.columns)

    def fitting(schema: pa.Schema) -> Iterator[Batch]:
        for batch in batched(rows, _BATCH_ROWS):
            if (table := types.fit(batch)).schema == schema:
                yield batch, table

    types.fit(next(batched(rows, _BATCH_ROWS), ()))
    schema = None
    while schema != types.schema:
        yield (schema := types.schema), fitting(schema)
    for name in types.mixed:
        notify(f'No one type fits the column "{name}", so it is written as text.')


class _Types:
    def __init__(self, columns: Iterable[str]) -> None:
        self._types = dict.fromkeys(columns, pa.null())
        self.mixed: list[str] = []

    @property
    def schema(self) -> pa.Schema:
        return pa.schema(self._types)

    def fit(self, batch: tuple[Row, ...]) -> pa.Table:
        """Widens the types to hold `batch`, and turns its values in mixed columns into text."""
        arrays = {name: self._array(name, batch) for name in self._types}
        self._types = {name: array.type for name, array in arrays.items()}
        return pa.table(arrays)

    def _array(self, name: str, batch: tuple[Row, ...]) -> pa.Array:
        if name not in self.mixed:
            try:
                return _widened([row.get(name) for row in batch], self._types[name])
            except (pa.ArrowException, OverflowError):
                self.mixed.append(name)
        for row in batch:
            if not isinstance(row.get(name), str | None):
                row[name] = json.dumps(row[name], ensure_ascii=False)
        return pa.array([row.get(name) for row in batch], pa.string())


def _widened(values: list[Any], so_far: pa.DataType) -> pa.Array:
    array = pa.array(values)
    both = [pa.schema({"": kind}) for kind in (so_far, array.type)]
    (kind,) = pa.unify_schemas(both, promote_options="permissive").types
    if "struct<>" in str(kind):
        raise pa.ArrowInvalid("Parquet has no form for an empty object")
    return array if kind == array.type else pa.array(values, kind)
