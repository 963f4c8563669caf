"""Column names: matching them, and finding the row of a sheet that holds them."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from conformative import UserError

SEARCH_ROWS = 30  # room for a title and export details above a table

Rows = Iterator[tuple[int, Any]]  # each with the number of its line or row


class Columns(NamedTuple):
    """The names that a reader looks for."""

    wanted: Sequence[str]  # a row needs one of these
    optional: Sequence[str] = ()


class Header(NamedTuple):
    line: int
    names: list[str]
    separator: str = ""

    def fields(self, cells: Sequence[Any]) -> dict[str, Any]:
        return {name: cell for name, cell in zip(self.names, cells, strict=False) if name}


class NoColumn(UserError):
    """Holds a line's number and the names found on it."""


@lru_cache(4096)
def folded(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().casefold())


def find_header(place: object, readings: Iterable[Header], columns: Columns) -> Header:
    """Of the ways to read the first rows, the earliest with the most known names."""
    wanted = set(map(folded, columns.wanted))
    known = wanted | set(map(folded, columns.optional))
    best, most = None, 0.0
    widest = Header(1, [])
    for reading in readings:
        names = [folded(name) for name in reading.names if name]
        if wanted.intersection(names):
            count = len(known.intersection(names)) if len(names) > 1 else 0.5
            # A lone name may be a title. If not, the prompts below may well list known words.
            below_a_lone_name = best and most < 1 and reading.line > best.line
            if count > most and not (below_a_lone_name and _is_prose(names, known, columns)):
                best, most = reading, count
        elif len(names) > len(widest.names) and (
            len(widest.names) < 2 or reading.line == widest.line
        ):
            widest = Header(reading.line, [name for name in reading.names if name])
    if best is None:
        raise NoColumn(widest.line, widest.names)
    refuse_repeats(f"{place}:{best.line}", best.names)
    while not best.names[-1]:
        best.names.pop()
    return best


def refuse_repeats(place: str, names: Iterable[object]) -> None:
    if repeated := [name for name, count in Counter(names).items() if name != "" and count > 1]:
        raise UserError(f'{place}: two columns are named "{repeated[0]}". Rename one.')


def _is_prose(names: list[str], known: set[str], columns: Columns) -> bool:
    return folded(columns.wanted[0]) not in names and not known.issuperset(names)
