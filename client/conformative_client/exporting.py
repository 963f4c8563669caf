"""A run, or the shards of one, as a single sorted file."""

import csv
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from conformative import UserError
from conformative_client.run import FAILURES, MANIFEST, SAMPLES, Run, Sample
from conformative_client.writer import replacing

_NUMBER = re.compile(r"-\d+([.,]\d+)?")
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")  # full-width signs count too


class _Place(NamedTuple):
    """Where a sample is stored. Places sort by prompt and index, with "9" before "10"."""

    padded_id: str
    prompt_id: str
    sample_index: int
    run_number: int
    offset: int


def export(runs: Sequence[Run], out: Path | str, *, overwrite: bool = False) -> int:
    """Write the samples of `runs` to a .csv or .jsonl file, and return how many there were.

    JSONL is exact. In CSV, text that a spreadsheet would run as a formula gains an apostrophe.
    """
    out = Path(out)
    _check_target(out, overwrite)
    for first, second in pairwise([runs[0], *runs]):
        if differences := first.manifest.differences(second.manifest):
            raise UserError(
                f"{first.path} and {second.path} are not shards of one job, because "
                f"{'; '.join(differences)}. Export them one at a time."
            )
    places, columns = _survey(runs)
    out.parent.mkdir(parents=True, exist_ok=True)
    with replacing(out) as draft:
        if out.suffix.lower() == ".csv":
            _write_table(draft, columns, _lines(runs, places))
        else:
            with draft.open("wb") as file:
                file.writelines(_lines(runs, places))
    return len(places)


def _check_target(out: Path, overwrite: bool) -> None:
    if out.suffix.lower() not in (".csv", ".jsonl"):
        raise UserError(f"{out}: unknown file type. Use .csv or .jsonl.")
    if out.name.lower() in (SAMPLES, FAILURES) and (out.parent / MANIFEST).exists():
        raise UserError(f"{out}: this file is part of a run. Choose another name.")
    if out.exists() and not overwrite:
        raise UserError(f"{out}: the file exists. Choose another name, or add --overwrite.")


def _survey(runs: Sequence[Run]) -> tuple[list[_Place], list[str]]:
    """The samples' places in order, and every column. The texts stay on disk."""
    places, columns = [], dict.fromkeys(Sample.model_fields)
    for number, run in enumerate(runs):
        for offset, sample in run.located_samples():
            padded_id = re.sub(r"\d+", lambda digits: digits[0].zfill(12), sample.prompt_id)
            places.append(_Place(padded_id, sample.prompt_id, sample.index, number, offset))
            columns |= dict.fromkeys(sample.columns)
    places.sort()
    for first, second in pairwise(places):
        if first[:3] == second[:3]:
            raise UserError(
                f"{runs[first.run_number].path} and {runs[second.run_number].path} both hold "
                f"sample {first.sample_index} of prompt {first.prompt_id}. Name each shard once."
            )
    return places, list(columns)


def _lines(runs: Sequence[Run], places: Iterable[_Place]) -> Iterator[bytes]:
    with ExitStack() as stack:
        files = {}
        for *_, number, offset in places:
            if number not in files:
                files[number] = stack.enter_context((runs[number].path / SAMPLES).open("rb"))
            files[number].seek(offset)
            yield files[number].readline()


def _write_table(path: Path, columns: list[str], lines: Iterable[bytes]) -> None:
    # Excel takes a file for UTF-8 only when it starts with a byte-order mark.
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        table = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        table.writerow(map(_cell, columns))
        for sample in map(json.loads, lines):
            table.writerow(_cell(sample.get(name)) for name in columns)


def _cell(value: Any) -> Any:
    if isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value):
        return f"'{value}"
    return value
