"""Role markers that are plain text, such as OLMo's `<|user|>`, which takes five ordinary tokens."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from jinja2 import TemplateError

_TAG = re.compile(r"<+[^\s<>]+>+|\[/?[A-Z_]+\]")
_ROLES = "system", "user", "assistant", "user"


def text_markers(tokenizer: Any) -> tuple[str, ...]:
    """The tags that the chat template puts around turns, less those with a token of their own."""
    tags: set[str] = set()
    for roles in (_ROLES, _ROLES[1:]) if tokenizer.chat_template else ():
        turns = [{"role": role, "content": "Hello"} for role in roles]
        with suppress(TemplateError):  # A template may refuse a system turn.
            chat = tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
            tags.update(_TAG.findall(chat))
    return tuple(sorted(tags - tokenizer.get_added_vocab().keys()))


def marker_positions(
    pieces: Sequence[str],  # each token as the vocabulary spells it
    markers: Sequence[str],
) -> list[int]:
    """The tokens that hold any part of a marker, however the text around it has cut it."""
    ends = np.cumsum([len(piece) for piece in pieces])
    positions: set[int] = set()
    for match in re.finditer("|".join(map(re.escape, markers)), "".join(pieces)):
        first, last = ends.searchsorted([match.start(), match.end() - 1], side="right").tolist()
        positions.update(range(first, last + 1))
    return sorted(positions)
