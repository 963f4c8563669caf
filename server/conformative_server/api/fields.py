"""The fields of a request's body: which are ours, which are slips, and which are for others."""

import re
from collections.abc import Iterable, Mapping
from copy import copy
from typing import Any

from starlette.requests import Request

from conformative.options import SHARED, OptionError, Options

MAX_FIELDS = 256


async def sent_body(request: Request) -> Any:
    """The body as it was when this was first called. vLLM's validators write to their input."""
    if "sent_body" not in request.state:
        request.state.sent_body = copy(await request.json())
    return request.state.sent_body


def sent_fields(request: Request) -> set[str]:
    """None are known for a request that was refused before `sent_body` had read it."""
    body = request.state.sent_body if "sent_body" in request.state else None
    return set(body) if isinstance(body, dict) else set()


def options_in(body: Mapping[str, Any]) -> dict[str, Any]:
    """The options that a body sets, not yet validated. Raises `OptionError`."""
    xargs = body.get("vllm_xargs") or {}
    if not isinstance(xargs, dict):
        raise OptionError("vllm_xargs", "must be an object")
    if len(body) + len(xargs) > MAX_FIELDS:
        raise OptionError("body", f"has more than {MAX_FIELDS} fields")
    _refuse_slips(body, Options.model_fields.keys() - SHARED)
    _refuse_slips(xargs, Options.model_fields)  # A reply's `ignored` would not show these.

    top_level = {k: v for k, v in body.items() if _is_option(k, v)}
    nested = {k: v for k in Options.model_fields if (v := xargs.get(k)) is not None}
    agree(top_level, nested, "vllm_xargs")
    return nested | top_level


def ignored(body: Mapping[str, Any], unread: Iterable[str]) -> list[str]:
    """Of the fields that vLLM does not read, those that the caller set and we do not read."""
    return sorted(
        field
        for field in unread
        if body.get(field) is not None
        and field != "vllm_xargs"
        and not _is_option(field, body[field])
    )


def agree(given: Mapping[str, Any], other: Mapping[str, Any], where: str) -> None:
    for field, value in given.items():
        if field in other and other[field] != value:
            raise OptionError(field, f"got {value!r:.60}, but {where} sets {other[field]!r:.60}")


def _is_option(field: str, value: Any) -> bool:
    """To clients of Text Generation Inference, `truncate` is a number of prompt tokens."""
    counts_tokens = field == "truncate" and isinstance(value, int) and value > 1
    return field in Options.model_fields and value is not None and not counts_tokens


def _refuse_slips(fields: Iterable[str], options: Iterable[str]) -> None:
    for field in fields:
        if field not in Options.model_fields and len(field) <= _MAX_SLIP_LENGTH:
            spellings = _spellings(field)
            for option in options:
                if spellings & _SPELLINGS[option]:
                    raise OptionError(field, f"no such option. Did you mean {option}?")


def _spellings(name: str) -> set[str]:
    """Two names share one if a letter is missing, added, wrong or misplaced."""
    letters = re.sub(r"[\W_]", "", name.lower())
    return {letters[:i] + letters[i + 1 :] for i in range(len(letters) + 1)}


_SPELLINGS = {option: _spellings(option) for option in Options.model_fields}
_MAX_SLIP_LENGTH = 2 * max(map(len, Options.model_fields))
