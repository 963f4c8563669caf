"""A chat template's role markers. Some are plain text: OLMo's `<|user|>` takes five tokens."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from jinja2 import TemplateError

_TAG = re.compile(r"<+[^\s<>]+>+|\[/?[A-Z_]+\]")
_ROLES = "system", "user", "assistant", "user"
_MESSAGE = "Hello"


def text_markers(tokenizer: Any) -> tuple[str, ...]:
    """The tags that the chat template puts around turns, less those with a token of their own."""
    tags = {tag for chat in _chats(tokenizer) for tag in _TAG.findall(chat)}
    return tuple(sorted(tags - tokenizer.get_added_vocab().keys()))


def user_turn(tokenizer: Any) -> tuple[str, str]:
    """What the template puts between a reply and the user's next message, and after that."""
    *_, before, after = ["", *"".join(_chats(tokenizer)).split(_MESSAGE)]
    return before, after


def _chats(tokenizer: Any) -> Iterator[str]:
    for roles in (_ROLES, _ROLES[1:]) if tokenizer.chat_template else ():
        turns = [{"role": role, "content": _MESSAGE} for role in roles]
        with suppress(TemplateError):  # A template may refuse a system turn.
            yield tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)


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
