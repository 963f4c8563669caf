"""The role of each token in a pair, read from the two tokenizers."""

from collections.abc import Collection
from typing import Any

from conformative import UserError
from conformative_server.decoding.roles import Vocabulary
from conformative_server.pair.markers import text_markers

# Reasoning and tool calls run from one of these to the next control token.
SPAN_OPENERS = ("<think>", "[THINK]", "<tool_call>", "[TOOL_CALLS]", "<|python_tag|>")
SPAN_CLOSERS = ("</think>", "[/THINK]", "</tool_call>")


def read_vocabulary(
    instruct: Any,  # a Transformers tokenizer
    base: Any,
    *,
    base_width: int,
    stop_ids: Collection[int],
    base_stop_ids: Collection[int],
) -> Vocabulary:
    """Raises `UserError` if an ordinary id means different text to the two models."""
    ours = {i: token for token, i in instruct.get_vocab().items()}
    theirs = {i: token for token, i in base.get_vocab().items() if i < base_width}
    added = instruct.added_tokens_decoder
    foreign = {i for i, token in ours.items() if theirs.get(i) != token}
    if clashes := (foreign & theirs.keys()) - added.keys():
        i = min(clashes)
        raise UserError(
            f"{base.name_or_path} has another vocabulary than {instruct.name_or_path}: "
            f"{len(clashes)} ids differ, such as {i} ({theirs[i]!r} against {ours[i]!r}). "
            "Name a base with the same tokenizer."
        )

    # Some tokenizers add plain text too, such as runs of spaces or HTML tags.
    markup = "".join((str(instruct.chat_template), *SPAN_OPENERS, *SPAN_CLOSERS))
    control = foreign | set(stop_ids)
    control |= {
        i for i, t in added.items() if t.special or (t.content.strip() and t.content in markup)
    }
    base_stops = {*base_stop_ids, base.eos_token_id} & theirs.keys()
    familiar = (base_stops | {base.bos_token_id, base.unk_token_id}) - foreign
    return Vocabulary(
        size=max(ours) + 1,
        num_shared=min(max(ours), max(theirs)) + 1,
        control_ids=tuple(sorted(control)),
        marker_ids=tuple(sorted(control - familiar)),
        text_markers=text_markers(instruct),
        opener_ids=tuple(i for i, t in added.items() if t.content in SPAN_OPENERS),
        base_stop_ids=tuple(sorted(base_stops)),
        line_break_id=base.encode("\n", add_special_tokens=False)[-1],
    )
