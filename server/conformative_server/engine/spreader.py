"""Steers each request that asks for `spread` away from its siblings, one step at a time."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.states import RequestState

from conformative_server import spread
from conformative_server.engine.groups import Groups
from conformative_server.engine.plan import Plan
from conformative_server.lexicon import Lexicon
from conformative_server.mixing import mix_
from conformative_server.vocabulary import Vocabulary


class Spreader:
    """A reply's gist is made anew from its tokens at each step, so preemption loses nothing."""

    def __init__(
        self, states: RequestState, vocabulary: Vocabulary, read_lexicon: Callable[[], Lexicon]
    ) -> None:
        self._states, self._read_lexicon = states, read_lexicon
        self._to_device = partial(async_tensor_h2d, device=states.device)
        self._groups = Groups(states.max_num_reqs)
        self._strength = np.zeros(states.max_num_reqs, np.float32)
        self._reply_start = np.zeros(states.max_num_reqs, np.int64)
        self._marker_ids = set(vocabulary.marker_ids)
        # A model that reasons starts its reply again at a marker, and only the device sees when.
        self._restarts = bool(vocabulary.opener_ids)
        self._is_restart = torch.zeros(vocabulary.size, dtype=torch.bool, device=states.device)
        self._is_restart[list(vocabulary.marker_ids)] = self._restarts

    @cached_property
    def _lexicon(self) -> Lexicon:
        """On a GPU the profiling run asks first, so the KV cache leaves room for it."""
        return self._read_lexicon()

    @cached_property
    def _prompts(self) -> Tensor:  # [max_num_reqs, width] gists
        return self._no_gists(self._states.max_num_reqs)

    @cached_property
    def _replies(self) -> Tensor:  # [num_rows, width] gists
        return self._no_gists(self._groups.num_rows)

    def add_request(self, slot: int, request_id: str, plan: Plan, prompt: Sequence[int]) -> None:
        self._strength[slot] = plan.spread
        if not plan.spread:
            return
        assert plan.options.group
        if self._groups.join(slot, request_id, plan.options.group):
            self._replies[self._groups.row_of_slot[slot]].zero_()
        # What follows a chat's last marker is the start of the reply, such as an incipit.
        ends = (i + 1 for i in reversed(range(len(prompt))) if prompt[i] in self._marker_ids)
        self._reply_start[slot] = start = next(ends, len(prompt))
        topic = self._to_device(np.array([[-1, *self._lexicon.topic(prompt[:start])]]))
        self._prompts[slot] = spread.gist(topic, self._lexicon.vectors, spread.PROMPT_WORDS)[0]

    def steer_(
        self,
        scores: Tensor,  # [num_reqs, vocab] float32 logits
        slots_np: np.ndarray,  # [num_reqs]
        lengths_np: np.ndarray,  # [num_reqs], of the prompt and the reply so far
        allowed: Tensor | None,  # [num_reqs] bool; None for all
    ) -> None:
        """Sharpen, then share out the words' probability anew. Other tokens keep their own."""
        num_generated = lengths_np - self._states.prompt_len.np[slots_np]
        unfaded = (num_generated < spread.LENGTH) | self._restarts
        active = np.flatnonzero((self._strength[slots_np] > 0) & (num_generated >= 0) & unfaded)
        if not len(active):
            return
        lexicon, device, slots = self._lexicon, self._to_device, slots_np[active]
        token_ids, age = self._reply_tokens(slots, lengths_np[active], num_generated[active])
        fade = 1 - age / spread.LENGTH

        own = device(self._groups.row_of_slot[slots])
        gists = spread.gist(token_ids, lexicon.vectors, spread.REPLY_WORDS)
        self._replies[own] = torch.where(fade[:, None] > 0, gists, self._replies[own])
        members, siblings = map(device, self._groups.siblings(slots))
        prompts = self._prompts[device(slots)]
        heading, quorum = spread.headings(siblings, self._replies[members], prompts)

        rows = device(active)
        steered = scores[rows]
        bonus = spread.word_bonus(steered, heading, lexicon.vectors, spread.MAX_BONUS)
        spread.damp_echoes_(bonus, token_ids, lexicon.weights, quorum)
        strength = device(self._strength[slots]) * fade * (1 if allowed is None else allowed[rows])
        steered *= 1 + spread.SHARPENING * (strength * quorum)[:, None]
        keep = siblings.new_ones(len(rows), len(lexicon.unsteered_ids))
        mix_(steered, bonus, strength, lexicon.unsteered_ids, keep)
        scores[rows] = steered

    def _reply_tokens(
        self, slots: np.ndarray, lengths: np.ndarray, num_generated: np.ndarray
    ) -> tuple[Tensor, Tensor]:
        """Each reply's last tokens, with -1 before its start, and how many of them it generated."""
        device = self._to_device
        positions = lengths[:, None] + np.arange(-spread.LENGTH, 0)
        columns = positions.clip(0, self._states.max_model_len - 1)  # a dummy run may be longer
        ids = self._states.all_token_ids.gpu[device(slots[:, None]), device(columns)]
        restarts = self._is_restart[ids.clamp(max=len(self._is_restart) - 1)]
        in_reply = device(positions >= self._reply_start[slots, None])
        in_reply &= restarts.flip(1).cumsum(1).flip(1) == 0
        return ids.long().where(in_reply, -1), in_reply.sum(1).minimum(device(num_generated))

    def _no_gists(self, count: int) -> Tensor:
        vectors = self._lexicon.vectors
        return vectors.new_zeros(count, vectors.shape[1], dtype=torch.float32)
