"""vLLM's sampler, with the base mixed in between truncation and the draw."""

import numpy as np
import torch
from torch import Tensor
from vllm import SamplingParams
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.sample.gumbel import gumbel_sample
from vllm.v1.worker.gpu.sample.min_p import apply_min_p
from vllm.v1.worker.gpu.sample.sampler import Sampler

from conformative_server.engine.slots import Slots
from conformative_server.engine.spans import Spans
from conformative_server.engine.spreader import Spreader
from conformative_server.mixing import mix_
from conformative_server.typical import keep_typical
from conformative_server.vocabulary import Vocabulary


class PairSampler(Sampler):
    shift: Tensor | None = None  # this step's `base_shift`, if any request mixes

    def __init__(
        self,
        sampler: Sampler,
        slots: Slots,
        spans: Spans | None,
        spreader: Spreader,
        vocabulary: Vocabulary,
    ) -> None:
        self.__dict__ |= vars(sampler)  # Take over its state, which is already on the device.
        self.slots = slots
        self.spans = spans
        self.spreader = spreader
        self.control_ids = torch.tensor(
            vocabulary.control_ids, dtype=torch.int64, device=self.req_states.device
        )
        self.unknown_to_base = self.control_ids >= vocabulary.num_shared

    def add_request(self, req_idx: int, sampling_params: SamplingParams) -> None:
        super().add_request(req_idx, sampling_params)
        self.needs_logits_processing[req_idx] = True  # so that we always get a float32 copy
        self.sampling_states.min_p.np[req_idx] = 0  # vLLM would apply it before we could mix

    def sample(
        self,
        logits: Tensor,  # [num_reqs, vocab]
        expanded_idx_mapping: Tensor,  # the same as `idx_mapping`, since nothing is speculated
        idx_mapping: Tensor,  # [num_reqs], each row's slot
        idx_mapping_np: np.ndarray,
        pos: Tensor,
        input_ids: Tensor,
        expanded_local_pos: Tensor,
        seq_lens_upper_bound_np: np.ndarray,
        return_logprobs: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """The sampled ids, and the scores whose softmax they were drawn from."""
        scores = self.apply_sampling_params(
            logits,
            expanded_idx_mapping,
            idx_mapping,
            idx_mapping_np,
            pos,
            input_ids,
            expanded_local_pos,
            seq_lens_upper_bound_np,
            skip_top_k_top_p=True,
        )
        slots = self.slots
        weight, allowed = slots.weight.gpu[idx_mapping], None
        if self.spans:
            generated = pos >= self.req_states.prefill_len.gpu[idx_mapping]
            inside = self.spans.advance(idx_mapping, input_ids, generated)
            allowed = ~inside | slots.mix_reasoning.gpu[idx_mapping]
            weight *= allowed

        mixes, first = slots.weight.np[idx_mapping_np] > 0, slots.mix_first.np[idx_mapping_np]
        if (mixes & first).any():
            self._mix(scores, weight * slots.mix_first.gpu[idx_mapping], idx_mapping)
        scores = self._truncate(scores, idx_mapping, idx_mapping_np)
        if (mixes & ~first).any():
            self._mix(scores, weight * ~slots.mix_first.gpu[idx_mapping], idx_mapping)
        self.shift = None
        lengths = seq_lens_upper_bound_np[: len(scores)]  # exact, but padded for a CUDA graph
        self.spreader.steer_(scores, idx_mapping_np, lengths, allowed)

        sampled = gumbel_sample(
            scores,
            idx_mapping,
            self.sampling_states.temperature.gpu,
            self.sampling_states.seeds.gpu,
            pos,
            apply_temperature=False,
            is_drafting=False,
            use_fp64=self.use_fp64_gumbel,
        )
        return sampled, scores

    def _mix(self, scores: Tensor, weight: Tensor, idx_mapping: Tensor) -> None:
        assert self.shift is not None
        keep = self.slots.keep_control.gpu[idx_mapping, None] | self.unknown_to_base
        mix_(scores, self.shift, weight, self.control_ids, keep)

    def _truncate(self, scores: Tensor, idx_mapping: Tensor, idx_mapping_np: np.ndarray) -> Tensor:
        """Min-p, top-k, top-p, then typical sampling, each on what the one before has left."""
        if self.slots.min_p.np[idx_mapping_np].any():
            apply_min_p(scores, idx_mapping, self.slots.min_p.gpu)
        scores = self.sampling_states.apply_top_k_top_p(scores, idx_mapping, idx_mapping_np)
        typical = np.flatnonzero(self.slots.typical_p.np[idx_mapping_np] < 1)
        if len(typical):
            rows = async_tensor_h2d(typical, device=scores.device)
            scores[rows] = keep_typical(scores[rows], self.slots.typical_p.gpu[idx_mapping[rows]])
        return scores
