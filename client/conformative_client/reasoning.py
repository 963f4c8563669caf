"""Without a reasoning parser, a server leaves the model's <think> block in the text."""

import re

_OPEN, _CLOSE = "<think>", "</think>"
# A tag that ends a block ends a line too, or sits tight between two sentences. One that is only
# spoken of has a space or a quote beside it.
_ENDS_A_BLOCK = re.compile(
    rf"(?<![^\n\w.!?\u3002]){_CLOSE}(?=\r?\n|\Z|[A-Z])|(?<=[.!?\u3002\uff01\uff1f]){_CLOSE}"
    rf"|(?<=\n){_CLOSE}(?! [a-z])"
)
_SPOKEN_OF = re.compile(rf"\s*{_OPEN} [a-z]")


def split_reasoning(text: str, cut_off: bool) -> tuple[str, str | None]:
    """The reply, and the reasoning before it."""
    before, _, after = text.partition(_CLOSE)
    is_closed = bool(_ENDS_A_BLOCK.match(text, len(before)))
    if before.lstrip().startswith(_OPEN):
        is_block = is_closed or cut_off or not _SPOKEN_OF.match(before)
    else:  # Some chat templates open the block themselves, so only its end shows.
        is_block = is_closed and _OPEN not in before and before.count("```") % 2 == 0
    if not is_block:
        return text, None
    return after.lstrip(), before.strip().removeprefix(_OPEN).strip()
