"""The role of each token in a pair."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Vocabulary:
    size: int  # ids from here on are padding
    num_shared: int  # the base has no logit for ids from here on
    control_ids: tuple[int, ...]  # stop tokens, special tokens and the template's markers
    marker_ids: tuple[int, ...]  # the control tokens that the base was not trained to read
    text_markers: tuple[str, ...]  # the markers that have no token of their own
    opener_ids: tuple[int, ...]
    base_stop_ids: tuple[int, ...]
    line_break_id: int

    def ends_in_span(self, token_ids: Sequence[int]) -> bool:
        """Whether the last control token opens reasoning or a tool call."""
        controls = set(self.control_ids)
        return next((i in self.opener_ids for i in reversed(token_ids) if i in controls), False)
