"""Keeping text from running as a formula, in a way that reading undoes."""

import re
from collections.abc import Iterable

# Full-width signs count too. So does text that looks guarded, or it would lose its apostrophe.
_FORMULA = re.compile(r"'*(?:[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20])")
_NUMBER = re.compile(r"-\d+([.,]\d+)?")


def guarded(text: str) -> str:
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def unguarded(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and guarded(cell[1:]) == cell else cell


def is_export(columns: Iterable[str]) -> bool:
    """Whether rows with these columns are samples, as a run folder and `export` hold them."""
    return {"prompt_id", "index", "finish_reason", "seed"}.issubset(columns)
