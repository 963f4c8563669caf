"""JSON values: parsed from text, or made from whatever a table's library hands over."""

import json
import math
from collections.abc import Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

MAX_DEPTH = 100  # a sample that is nested much deeper could be stored, but not read back

_DECODER = json.JSONDecoder()


def parse_json(text: str) -> Any:
    """Raises `JSONDecodeError`, also for what is valid but too deep or too long to hold."""
    value, end = parse_json_at(text := text.strip(), 0)
    if end < len(text):
        raise json.JSONDecodeError("Extra data", text, end)
    return value


def json_or_text(text: str) -> Any:
    """What `text` holds as JSON, or else `text` itself."""
    try:
        return parse_json(text)
    except json.JSONDecodeError:
        return text


def parse_json_at(text: str, start: int) -> tuple[Any, int]:
    """The value that begins at `start`, and where it ends."""
    try:
        value, end = _DECODER.raw_decode(text, start)
        if text.count("[", start, end) + text.count("{", start, end) > MAX_DEPTH:
            plain(value)
    except json.JSONDecodeError:
        raise
    except RecursionError:
        raise json.JSONDecodeError(f"nested over {MAX_DEPTH} deep", text, start) from None
    except ValueError:
        raise json.JSONDecodeError("a number has thousands of digits", text, start) from None
    return value, end


def plain(value: Any, depth: int = 0) -> Any:
    """`value` in JSON's types, where it has a form in them. Raises `RecursionError` if too deep.

    NaN is None. Arrow gives every object the keys of all the others, so those that hold nothing go.
    """
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return None if math.isnan(value) else float(value)
    if depth > MAX_DEPTH:
        raise RecursionError
    if isinstance(value, Mapping):
        return {str(key): plain(item, depth + 1) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [plain(item, depth + 1) for item in value]
    if type(value).__name__ in ("NAType", "NaTType"):  # how pandas says that nothing is there
        return None
    if isinstance(value, date | time | timedelta | Decimal | UUID):
        return str(value)
    return plain(value.tolist(), depth + 1) if hasattr(value, "tolist") else value


def is_json(value: Any) -> bool:
    try:
        json.dumps(value, ensure_ascii=False).encode()
    except (TypeError, ValueError, RecursionError):
        return False
    return True


def is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and not math.isfinite(value))
