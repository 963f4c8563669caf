"""The role of each token in a pair, read from the two tokenizers."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from conformative import UserError
from conformative_server.decoding.roles import Spans, Vocabulary
from conformative_server.pair.markers import text_markers, user_turn

# A tool call goes on after each of these. vLLM's tool parsers have no common name for them.
IN_CALLS = "<tool_call>", "<|tool_call>", '<|"|>', "[TOOL_CALLS]", "[ARGS]", "<|python_tag|>"
PRIVATE_USE = 0xF0000  # Characters from here on stand for control tokens: no text spells those.


def read_vocabulary(
    instruct: Any,  # a Transformers tokenizer
    base: Any,
    *,
    base_width: int,
    stop_ids: Collection[int],
    base_stop_ids: Collection[int],
    reasoning: Mapping[str, str] | None = None,  # opening marker -> closing marker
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

    calls = dict.fromkeys(instruct.get_added_vocab().keys() & IN_CALLS, "")
    spans, role_markers = {**calls, **(reasoning or {})}, text_markers(instruct)
    # Some tokenizers add plain text too, such as runs of spaces or HTML tags.
    markup = "".join((str(instruct.chat_template), *spans, *spans.values(), "</tool_call>"))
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
        text_markers=role_markers,
        user_turn=user_turn(instruct),
        spans=_spans(instruct, ours, spans, role_markers, control) if spans else None,
        base_stop_ids=tuple(sorted(base_stops)),
        line_break_id=base.encode("\n", add_special_tokens=False)[-1],
    )


def _spans(
    tokenizer: Any,
    pieces: dict[int, str],
    spans: Mapping[str, str],
    role_markers: Collection[str],
    control: set[int],
) -> Spans:
    pieces = pieces | {i: chr(PRIVATE_USE + n) for n, i in enumerate(control)}

    def spelled(markers: Iterable[str]) -> set[str]:
        encoded = (tokenizer.encode(m.strip(), add_special_tokens=False) for m in markers if m)
        # SentencePiece puts its sign for a space before any text.
        return {"".join(pieces[i] for i in ids).lstrip("▁") for ids in encoded}

    return Spans.of(pieces, spelled(spans), spelled([*spans.values(), *role_markers]), control)
