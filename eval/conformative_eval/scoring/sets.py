"""The sets to score and their references, however they were handed over."""

import re
from collections.abc import Mapping, Sequence

from pydantic import BaseModel

from conformative import UserError
from conformative_client import Run
from conformative_client.containers import IN_MEMORY, Source, name_of
from conformative_eval.reading import Reading, read_set
from conformative_eval.texts import Text


def read_sets(sets: Source, reference: Source) -> tuple[dict[str, list[Text]], Reading]:
    """The texts by name, and the reference with everyone's notes. Each source is read once."""
    named = _named(sets)
    is_absent = reference is None or (isinstance(reference, list | tuple) and not reference)
    human = Reading([]) if is_absent else _read("the references", reference)
    readings = {
        name: human if source is reference and not is_absent else _read(name, source)
        for name, source in named.items()
    }
    notes = [f"{name}: {note}" for name, reading in readings.items() for note in reading.notes]
    notes += [f"The references: {note}" for note in human.notes]
    return {name: reading.texts for name, reading in readings.items()}, Reading(human.texts, notes)


def _read(name: str, source: Source) -> Reading:
    try:
        return read_set(source)
    except UserError as error:  # A table in memory has no name of its own.
        raise UserError(re.sub(rf"^{IN_MEMORY}(?=:)", lambda _: name, str(error))) from None


def _named(sets: Source) -> Mapping[str, Source]:
    if isinstance(sets, Mapping) and not any(map(_is_column, sets.values())):
        if not sets:
            raise UserError("there is no set to score.")
        return sets
    if isinstance(sets, Sequence) and sets and all(isinstance(run, Run) for run in sets):
        return {name_of(run): run for run in sets}
    return {name_of(sets): sets}


def _is_column(values: Source) -> bool:
    """A dict may name sets, or be a table whose values are its columns."""
    is_list = type(values) in (list, tuple) or getattr(values, "ndim", None) == 1
    return is_list and not all(isinstance(row, Text | Mapping | BaseModel) for row in values)
