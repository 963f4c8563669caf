"""A run, or the shards of one, as a single sorted file."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from conformative import UserError
from conformative_client.exporting.formats import WRITERS
from conformative_client.exporting.rows import ChatRows
from conformative_client.exporting.selection import Selection
from conformative_client.notices import notify
from conformative_client.run import FAILURES, SAMPLES, Run
from conformative_client.writer import replacing


def export(
    runs: Run | Path | str | Sequence[Run | Path | str],
    out: Path | str,
    *,
    overwrite: bool = False,
    messages: bool = False,
    drop_duplicates: bool = False,
    drop_cut_off: bool = False,
) -> int:
    """Write the samples of `runs` to a .jsonl, .parquet or .csv file, and return how many.

    With `messages`, each row is a whole chat, to train on. What is dropped or missing is counted on
    standard error. In CSV, text that a spreadsheet would run as a formula gains an apostrophe.
    """
    given = [runs] if isinstance(runs, Run | Path | str) else runs
    shards, out = [run if isinstance(run, Run) else Run(run) for run in given], Path(out)
    _check_target(out, overwrite, messages)
    _check_shards(shards)
    selection = Selection(shards, drop_duplicates, drop_cut_off)
    out.parent.mkdir(parents=True, exist_ok=True)
    with replacing(out) as draft:
        WRITERS[out.suffix.lower()](draft, ChatRows(selection) if messages else selection)
    for note in selection.notes:
        notify(note)
    return len(selection)


def _check_target(out: Path, overwrite: bool, messages: bool) -> None:
    if out.suffix.lower() not in WRITERS:
        raise UserError(f"{out}: unknown file type. Use {', '.join(WRITERS)}.")
    if messages and out.suffix.lower() == ".csv":
        raise UserError(f"{out}: a trainer cannot read chats from CSV. Use .jsonl or .parquet.")
    if out.name.lower() in (SAMPLES, FAILURES) and Run(out.parent).is_begun:
        raise UserError(f"{out}: this file is part of a run. Choose another name.")
    if out.exists() and not overwrite:
        raise UserError(f"{out}: the file exists. Choose another name, or add --overwrite.")


def _check_shards(runs: Sequence[Run]) -> None:
    if not runs:
        raise UserError("there is no run to export.")
    for first, second in pairwise(runs):
        # Shards that were given no seed have each drawn their own.
        if differences := first.manifest.differences(second.manifest, but="seed"):
            raise UserError(
                f"{first.path} and {second.path} are not shards of one job, because "
                f"{'; '.join(differences)}. Export them one at a time."
            )
