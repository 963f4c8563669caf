"""The role of each token in a pair, and where reasoning and tool calls begin and end."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True)
class Spans:
    """Reads a text token by token. It starts in state 0, and an odd state lies inside a span.

    A span runs from an opening marker to a closing marker or the next control token. A marker may
    be plain text that is cut into tokens in any way, so a state also holds how much of one is read.
    """

    moves: dict[int, tuple[int, ...]]  # for a token, the state that follows each state
    otherwise: tuple[int, ...]  # the same for all other tokens

    def after(self, token_ids: Iterable[int], state: int = 0) -> int:
        for token in token_ids:
            state = self.moves.get(token, self.otherwise)[state]
        return state

    @classmethod
    def of(
        cls,
        pieces: Mapping[int, str],  # how each token is spelled
        openers: Collection[str],
        closers: Collection[str],
        control_ids: Collection[int],
    ) -> Self:
        opens = dict.fromkeys(closers, False) | dict.fromkeys(openers, True)
        heads = sorted({""} | {marker[:i] for marker in opens for i in range(len(marker))}, key=len)
        states = [(head, inside) for head in heads for inside in (False, True)]
        numbers = {state: number for number, state in enumerate(states)}

        def move(head: str, inside: bool, piece: str) -> int:
            text = head + piece
            ends = [(text.rfind(m) + len(m), opens[m]) for m in opens if m in text]
            inside = max((end for end in ends if end[0] > len(head)), default=(0, inside))[1]
            return numbers[next(h for h in reversed(heads) if text.endswith(h)), inside]

        # Any other token can neither begin a marker nor go on with one.
        rests = tuple(marker[i:] for marker in opens for i in range(1, len(marker)))
        parts = {rest[:i] for rest in rests for i in range(1, len(rest))}
        firsts = {marker[0] for marker in opens}
        moves = {
            i: tuple(move(head, inside and i not in control_ids, piece) for head, inside in states)
            for i, piece in pieces.items()
            if i in control_ids or piece in parts or piece.startswith(rests) or firsts & {*piece}
        }
        return cls(moves, otherwise=tuple(int(inside) for _, inside in states))


@dataclass(frozen=True)
class Vocabulary:
    size: int  # ids from here on are padding
    num_shared: int  # the base has no logit for ids from here on
    control_ids: tuple[int, ...]  # stop tokens, special tokens and the template's markers
    marker_ids: tuple[int, ...]  # the control tokens that the base was not trained to read
    text_markers: tuple[str, ...]  # the markers that have no token of their own
    user_turn: tuple[str, str]  # the template's text before and after the user's last message
    spans: Spans | None  # if the model reasons or calls tools
    base_stop_ids: tuple[int, ...]
    line_break_id: int
