"""Steers each request that asks for `spread` away from its siblings, one step at a time."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.states import RequestState

from conformative_server import spread
from conformative_server.engine.groups import Groups
from conformative_server.engine.plan import Plan
from conformative_server.lexicon import Lexicon
from conformative_server.vocabulary import Vocabulary


class Steering(NamedTuple):
    """One step's. Every field but `words` has an entry for each of `rows`."""

    rows: np.ndarray  # of the batch
    recent: spread.Recent
    course: spread.Course
    frames: Tensor
    strength: Tensor
    words: spread.Words

    def apply_(
        self,
        scores: Tensor,  # [len(chunk), vocab] float32 logits
        chunk: slice,  # of the batch's rows
        allowed: Tensor | None,  # [len(chunk)] bool; None for all
    ) -> None:
        own = slice(*self.rows.searchsorted([chunk.start, chunk.stop]))
        if own.start == own.stop:
            return
        rows = async_tensor_h2d(self.rows[own] - chunk.start, device=scores.device)
        recent = spread.Recent(*(field[own] for field in self.recent))
        course = spread.Course(*(field[own] for field in self.course))
        strength = self.strength[own] * (1 if allowed is None else allowed[rows])
        steered = scores[rows]
        spread.steer_(steered, recent, course, self.frames[own], strength, self.words)
        scores[rows] = steered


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
        # A model that reasons starts its reply again at a marker, and only the device sees when.
        self._restarts = bool(vocabulary.opener_ids)
        self._is_marker = torch.zeros(vocabulary.size, dtype=torch.bool, device=states.device)
        self._is_marker[list(vocabulary.marker_ids)] = True

    @cached_property
    def _lexicon(self) -> Lexicon:
        """On a GPU the profiling run asks first, so the KV cache leaves room for it."""
        return self._read_lexicon()

    @cached_property
    def _prompts(self) -> Tensor:  # [max_num_reqs, width] gists
        return self._no_gists(self._states.max_num_reqs)

    @cached_property
    def _frames(self) -> Tensor:  # [max_num_reqs, num_frame_ids]
        ids = self._lexicon.words.frame_ids
        return ids.new_zeros(self._states.max_num_reqs, len(ids), dtype=torch.bool)

    @cached_property
    def _replies(self) -> spread.Gists:
        num_rows = self._groups.num_rows
        return spread.Gists(self._no_gists(num_rows), self._no_gists(num_rows))

    def add_request(self, slot: int, request_id: str, plan: Plan, prompt: Sequence[int]) -> None:
        self._strength[slot] = plan.spread
        if not plan.spread:
            return
        assert plan.options.group
        topic_ids, frame, start = self._lexicon.read(prompt)
        self._prompts[slot] = self._gist(spread.prompt_gist, topic_ids)
        self._frames[slot] = self._to_device(np.array(frame, bool))
        self._reply_start[slot] = start
        if self._groups.join(slot, request_id, plan.options.group):
            incipit = self._gist(spread.reply_gist, prompt[start:][-spread.LENGTH :])
            row = self._groups.row_of_slot[slot]
            self._replies.incipit[row] = self._replies.whole[row] = incipit

    def steering(
        self,
        slots_np: np.ndarray,  # [num_reqs]
        lengths_np: np.ndarray,  # [num_reqs], of the prompt and the reply so far
    ) -> Steering | None:
        num_generated = lengths_np - self._states.prompt_len.np[slots_np]
        unfaded = (num_generated < spread.LENGTH) | self._restarts
        active = np.flatnonzero((self._strength[slots_np] > 0) & (num_generated >= 0) & unfaded)
        if not len(active):
            return None
        device, slots = self._to_device, slots_np[active]
        recent, age = self._recent(slots, lengths_np[active], num_generated[active])
        fade = 1 - age / spread.LENGTH
        at = device(slots)
        course = self._course(slots, recent.reply, self._prompts[at], fade > 0)
        strength = device(self._strength[slots]) * fade
        return Steering(active, recent, course, self._frames[at], strength, self._lexicon.words)

    def _course(
        self, slots: np.ndarray, token_ids: Tensor, prompts: Tensor, is_fresh: Tensor
    ) -> spread.Course:
        """Bring these replies' gists up to date, then read each against its siblings'."""
        device, (incipits, wholes) = self._to_device, self._replies
        own = device(self._groups.row_of_slot[slots])
        gists = spread.reply_gist(token_ids, self._lexicon.words.vectors)
        wholes[own] = torch.where(is_fresh[:, None], gists, wholes[own])
        members, siblings = map(device, self._groups.siblings(slots))
        group = spread.Gists(incipits[members], wholes[members])
        return spread.course(spread.Gists(incipits[own], gists), group, siblings, prompts)

    def _recent(
        self, slots: np.ndarray, lengths: np.ndarray, num_generated: np.ndarray
    ) -> tuple[spread.Recent, Tensor]:
        """Each request's last tokens, less any reasoning, and how many its reply generated."""
        device = self._to_device
        positions = lengths[:, None] + np.arange(-spread.LENGTH, 0)
        columns = positions.clip(0, self._states.max_model_len - 1)  # a dummy run may be longer
        ids = self._states.all_token_ids.gpu[device(slots[:, None]), device(columns)].long()
        starts = self._reply_start[slots, None]
        in_prompt = device((positions >= 0) & (positions < starts))
        in_reply = device(positions >= starts)
        if self._restarts:
            is_marker = self._is_marker[ids.clamp(max=len(self._is_marker) - 1)]
            in_reply &= is_marker.flip(1).cumsum(1).flip(1) == 0
        recent = spread.Recent(ids.where(in_reply, -1), ids.where(in_prompt | in_reply, -1))
        return recent, in_reply.sum(1).minimum(device(num_generated))

    def _gist(self, of: Callable[[Tensor, Tensor], Tensor], token_ids: Iterable[int]) -> Tensor:
        ids = self._to_device(np.array([[-1, *token_ids]]))
        return of(ids, self._lexicon.words.vectors)[0]

    def _no_gists(self, count: int) -> Tensor:
        vectors = self._lexicon.words.vectors
        return vectors.new_zeros(count, vectors.shape[1], dtype=torch.float32)
