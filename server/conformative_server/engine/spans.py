"""Tracks on the device which requests are inside the model's reasoning or a tool call."""

from collections.abc import Sequence

import torch
from torch import Tensor
from vllm.v1.worker.gpu.buffer_utils import StagedWriteTensor

from conformative_server.decoding.roles import Spans


class SpanTracker:
    """Keeps each request's state at its last few positions, since a draft may be taken back."""

    def __init__(
        self, spans: Spans, vocab_size: int, max_num_reqs: int, max_rows: int, device: torch.device
    ) -> None:
        self._spans, self._depth = spans, max_rows + 1
        self._states = StagedWriteTensor((max_num_reqs, self._depth), torch.int32, device)
        kinds = {moves: i for i, moves in enumerate({spans.otherwise, *spans.moves.values()})}
        self._moves = self._states.gpu.new_tensor(list(kinds))  # [num_kinds, num_states]
        own = (kinds[spans.moves.get(i, spans.otherwise)] for i in range(vocab_size))
        self._kinds = self._moves.new_tensor(list(own))

    def add_request(self, slot: int, token_ids: Sequence[int]) -> None:
        """`token_ids` is the prompt, and after a preemption the reply so far."""
        self._states.stage_write(slot, 0, [self._spans.after(token_ids)] * self._depth)

    def apply_staged_writes(self) -> None:
        self._states.apply_write()

    def advance(
        self,
        slots: Tensor,  # [num_rows]
        positions: Tensor,  # [num_rows]
        token_ids: Tensor,  # [num_rows], at those positions
        generated: Tensor,  # [num_rows] bool: `add_request` has not seen that token
    ) -> Tensor:  # [num_rows] bool
        """Whether the token after each row's lies inside a span."""
        states, kinds = self._states.gpu, self._kinds[token_ids.clamp(0, len(self._kinds) - 1)]
        for _ in range(self._depth - 1):  # Each pass settles one more of a request's rows.
            before = states[slots, (positions - 1) % self._depth]
            after = self._moves[kinds, before].where(generated, before)
            states[slots, positions % self._depth] = after
        return after % 2 == 1
