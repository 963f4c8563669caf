"""Tables that have their own types: in memory, in Parquet, or on the Hugging Face Hub."""

from collections.abc import Iterable, Mapping
from io import IOBase
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from conformative import UserError
from conformative_client.containers.header import Rows, refuse_repeats
from conformative_client.values import MAX_DEPTH, plain

_BATCH_ROWS = 1024
_READ_BYTES = 2**20


def memory_rows(table: Any, split: str | None = None) -> Rows:
    """A pandas, Polars, Arrow or `datasets` table, a dict of columns, or any iterable of rows."""
    try:
        for number, row in enumerate(items(table, split), 1):
            if isinstance(row, BaseModel):
                row = row.model_dump()
            elif hasattr(row, "_asdict"):
                row = row._asdict()
            if isinstance(row, Mapping):
                yield number, {str(name): plain(value) for name, value in row.items()}
            else:
                yield number, plain(row)
    except RecursionError:
        raise UserError(f"a row is nested over {MAX_DEPTH} deep.") from None


def parquet_rows(path: Path) -> Rows:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        with ParquetFile(path, buffer_size=_READ_BYTES, pre_buffer=False) as file:
            refuse_repeats(str(path), file.schema_arrow.names)
            yield from memory_rows(_arrow_rows(file.iter_batches(_BATCH_ROWS, use_threads=False)))
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path}: not readable as Parquet ({str(error).strip()}).") from None


def data_set_rows(name: str, subset: str | None, split: str | None) -> Rows:
    """A data set on the Hub, streamed, or a folder that holds one."""
    import datasets

    folder = Path(name)
    try:
        if (folder / "state.json").exists() or (folder / "dataset_dict.json").exists():
            yield from memory_rows(datasets.load_from_disk(name), split)
        else:
            yield from memory_rows(datasets.load_dataset(name, subset, streaming=True), split)
    except UserError as error:
        raise UserError(f"{name}: {error}") from None
    except Exception as error:  # the network, the Hub and each format have their own
        what = "a run folder" if folder.is_dir() else "a file"
        hint = f" Name the subset as in {name}:SUBSET." if "onfig name" in str(error) else ""
        raise UserError(
            f"{name} is neither {what} nor a data set within reach: {error}{hint}"
        ) from None


def items(table: Any, split: str | None = None) -> Iterable[Any]:
    """The rows as their library gives them. Iterating some tables would give their columns."""
    kind = type(table).__name__
    if isinstance(table, Mapping):
        is_split = all(hasattr(part, "features") for part in table.values())
        return _choose_split(table, split) if is_split else _column_rows(table)
    if hasattr(type(table), "itertuples"):  # pandas, whose columns may mix types as Arrow's may not
        if named := [name for name in table.index.names if name and name not in table.columns]:
            table = table.reset_index(named)
        refuse_repeats(kind, names := list(table.columns))
        rows = table.itertuples(index=False, name=None)
        return (dict(zip(names, row, strict=True)) for row in rows)
    if hasattr(table, "__arrow_c_stream__") and hasattr(table, "schema"):
        from pyarrow import RecordBatchReader

        batches = RecordBatchReader.from_stream(table)
        refuse_repeats(kind, batches.schema.names)
        return _arrow_rows(batches)
    if hasattr(table, "to_pylist"):  # one column of Arrow's
        return table.to_pylist()
    if fields := getattr(getattr(table, "dtype", None), "names", None):  # NumPy's records
        return _column_rows({name: table[name] for name in fields})
    if not isinstance(table, Iterable) or isinstance(table, IOBase | bytes):
        raise UserError(f"expected a path, a table or a list of rows, but got {kind}.")
    return table


def _arrow_rows(batches: Iterable[Any]) -> Iterable[dict[str, Any]]:
    for batch in batches:
        for start in range(0, len(batch), _BATCH_ROWS):
            yield from batch.slice(start, _BATCH_ROWS).to_pylist()


def _column_rows(table: Mapping[str, Any]) -> Iterable[dict[str, Any]]:
    columns = table.values()
    is_list = (hasattr(c, "__len__") and not isinstance(c, str | Mapping) for c in columns)
    if not all(is_list) or len(set(map(len, columns))) > 1:
        raise UserError("a dict must hold columns of one length. For a single row, pass [row].")
    return (dict(zip(table, row, strict=True)) for row in zip(*columns, strict=True))


def _choose_split(splits: Mapping[str, Any], name: str | None) -> Iterable[Any]:
    name = name or (next(iter(splits)) if len(splits) == 1 else "train")
    if name not in splits:
        raise UserError(f'no split "{name}". Choose with --split: {", ".join(splits)}.')
    return splits[name].with_format(None)
