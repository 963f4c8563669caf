"""Words for lengths and cuts. In a script that has no spaces, each character counts as one."""

from collections.abc import Iterator
from itertools import islice

import regex

# Line-break class SA is Thai, Lao, Khmer, Burmese and their kin.
_SCRIPTS = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Bopomofo}\p{Yi}\p{Tibetan}\p{lb=SA}"
_CHARACTER = regex.compile(rf"[{_SCRIPTS}]\p{{M}}*")
# Punctuation stays with its word, as it does between spaces.
_WORD = regex.compile(rf"\p{{P}}*+{_CHARACTER.pattern}\p{{P}}*|[^\s\x1c-\x1f{_SCRIPTS}]+")


def spaced(text: str) -> str:
    """With spaces around each character that is a word, for tools that expect them."""
    return text if text.isascii() else _CHARACTER.sub(r" \g<0> ", text)


def count_words(text: str) -> int:
    is_spaced = text.isascii() or not _CHARACTER.search(text)
    return len(text.split() if is_spaced else _WORD.findall(text))  # the first is only faster


def windows(text: str, size: int) -> Iterator[str]:
    """Consecutive stretches of at most `size` words."""
    spans = [word.span() for word in _WORD.finditer(text)]
    for start in range(0, len(spans), size):
        yield text[spans[start][0] : spans[min(start + size, len(spans)) - 1][1]]


def first_words(text: str, count: int) -> str:
    if count_words(text) <= count:
        return text
    return text[: next(islice(_WORD.finditer(text), count, None)).start()].rstrip()
