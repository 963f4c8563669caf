"""Tracks which requests are inside the model's reasoning or a tool call."""

from collections.abc import Sequence

import torch
from torch import Tensor
from vllm.v1.worker.gpu.buffer_utils import StagedWriteTensor

from conformative_server.decoding.roles import Vocabulary


class Spans:
    """A request is inside a span if the last control token that it has seen opens one."""

    def __init__(self, vocabulary: Vocabulary, max_num_reqs: int, device: torch.device) -> None:
        self._vocabulary = vocabulary
        opens = {i: int(i in vocabulary.opener_ids) for i in vocabulary.control_ids}
        self._inside = StagedWriteTensor(max_num_reqs, torch.int32, device)
        # The state that each token leads to, or -1 if it changes nothing.
        self._effect = torch.full((vocabulary.size,), -1, dtype=torch.int32, device=device)
        self._effect[list(opens)] = self._effect.new_tensor(list(opens.values()))

    def add_request(self, slot: int, token_ids: Sequence[int]) -> None:
        """`token_ids` is the prompt, and after a preemption the reply so far."""
        self._inside.stage_write_elem(slot, int(self._vocabulary.ends_in_span(token_ids)))

    def apply_staged_writes(self) -> None:
        self._inside.apply_write()

    def advance(
        self,
        slots: Tensor,  # [num_reqs]
        last_token_ids: Tensor,  # [num_reqs]
        generated: Tensor,  # [num_reqs] bool: `add_request` has not seen that token
    ) -> Tensor:  # [num_reqs] bool
        """Whether each request's next token lies inside a span."""
        effect = self._effect[last_token_ids.clamp(max=len(self._effect) - 1)]
        inside = torch.where(generated & (effect >= 0), effect, self._inside.gpu[slots])
        self._inside.gpu[slots] = inside
        return inside.bool()
