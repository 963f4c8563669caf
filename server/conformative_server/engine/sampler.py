"""vLLM's sampler, with the base mixed in between truncation and the draw."""

from dataclasses import replace
from math import ceil

import numpy as np
import torch
from torch import Tensor
from vllm import SamplingParams
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.sample.gumbel import gumbel_sample
from vllm.v1.worker.gpu.sample.min_p import apply_min_p
from vllm.v1.worker.gpu.sample.output import SamplerOutput
from vllm.v1.worker.gpu.sample.sampler import Sampler

from conformative_server.decoding.mixing import clear_dead_rows_, fused_mix_base_, mix_base_
from conformative_server.decoding.roles import Vocabulary
from conformative_server.decoding.truncation import exclude_top_choices, keep_typical
from conformative_server.engine.scheduling import NO_TOKEN, NOT_FINITE
from conformative_server.engine.slots import MIN_MASS, Slots
from conformative_server.engine.spans import SpanTracker
from conformative_server.pair.sizing import CHUNK_SCORES


class PairSampler(Sampler):
    base_logits: Tensor | None = None  # this step's, if any request reads the base

    def __init__(
        self,
        sampler: Sampler,
        slots: Slots,
        spans: SpanTracker | None,
        vocabulary: Vocabulary,
    ) -> None:
        self.__dict__ |= vars(sampler)  # Take over its state, which is already on the device.
        self.slots = slots
        self.spans = spans
        self.num_shared = vocabulary.num_shared
        device = self.req_states.device
        self.control_ids = torch.tensor(vocabulary.control_ids, dtype=torch.int64, device=device)
        self.spared_ids = self.control_ids.new_tensor(
            [*vocabulary.control_ids, vocabulary.line_break_id]
        )
        self.unknown_to_base = self.control_ids >= vocabulary.num_shared
        self.mix_base_ = mix_base_ if device.type == "cpu" else fused_mix_base_

    def add_request(self, req_idx: int, sampling_params: SamplingParams) -> None:
        super().add_request(req_idx, sampling_params)
        self.needs_logits_processing[req_idx] = True  # so that we always get a float32 copy
        self.sampling_states.min_p.np[req_idx] = 0  # vLLM would apply it before we could mix
        self.sampling_states.top_p.np[req_idx] = max(sampling_params.top_p, MIN_MASS)

    def __call__(self, logits: Tensor, batch: InputBatch) -> SamplerOutput:
        """Sample a chunk of rows at a time: the KV cache gets what the peak of memory leaves."""
        self._logprobs_dims = super().get_logprobs_dims(batch.idx_mapping_np)
        # Sampling masks of different widths cannot be joined.
        count = 1 if self.return_sampling_mask else ceil(logits.numel() / CHUNK_SCORES)
        outputs = []
        for i in range(count):
            self._rows = rows = slice(i * len(logits) // count, (i + 1) * len(logits) // count)
            output = super().__call__(logits[rows], part(batch, rows) if count > 1 else batch)
            counted = 0 if output.num_nans is None else output.num_nans
            codes = torch.where(self._peaks.isneginf(), NO_TOKEN, NOT_FINITE)
            outputs.append(replace(output, num_nans=codes.where(~self._peaks.isfinite(), counted)))
        self.base_logits = None
        return _joined(outputs)

    def get_logprobs_dims(self, idx_mapping_np: np.ndarray) -> tuple[int, int] | None:
        return self._logprobs_dims  # the whole batch's, so that the chunks' can be joined

    def sample(
        self,
        logits: Tensor,  # [num_rows, vocab], of the chunk `self._rows`
        expanded_idx_mapping: Tensor,  # the same as `idx_mapping`, since nothing is speculated
        idx_mapping: Tensor,  # [num_rows], each row's slot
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
        weight = slots.weight.gpu[idx_mapping]
        if self.spans:
            generated = pos >= self.req_states.prefill_len.gpu[idx_mapping]
            inside = self.spans.advance(idx_mapping, pos, input_ids, generated, 1)
            weight *= ~inside | slots.mix_reasoning.gpu[idx_mapping]

        mixes, first = slots.weight.np[idx_mapping_np] > 0, slots.mix_first.np[idx_mapping_np]
        if (mixes & first).any():
            self._mix(scores, logits, weight * slots.mix_first.gpu[idx_mapping], idx_mapping)
        self._peaks = clear_dead_rows_(scores)
        scores = self._truncate(scores, idx_mapping, idx_mapping_np)
        if (mixes & ~first).any():
            self._mix(scores, logits, weight * ~slots.mix_first.gpu[idx_mapping], idx_mapping)
            self._peaks = clear_dead_rows_(scores).where(self._peaks.isfinite(), self._peaks)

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

    def _mix(self, scores: Tensor, logits: Tensor, weight: Tensor, idx_mapping: Tensor) -> None:
        assert self.base_logits is not None
        keep = self.slots.keep_control.gpu[idx_mapping, None] | self.unknown_to_base
        base = self.base_logits[self._rows]
        self.mix_base_(scores, logits, base, self.num_shared, weight, self.control_ids, keep)

    def _truncate(self, scores: Tensor, idx_mapping: Tensor, idx_mapping_np: np.ndarray) -> Tensor:
        """Min-p, top-k, top-p, typical sampling, then XTC, each on what the one before has left."""
        if self.slots.min_p.np[idx_mapping_np].any():
            apply_min_p(scores, idx_mapping, self.slots.min_p.gpu)
        scores = self.sampling_states.apply_top_k_top_p(scores, idx_mapping, idx_mapping_np)
        typical = np.flatnonzero(self.slots.typical_p.np[idx_mapping_np] < 1)
        if len(typical):
            rows = async_tensor_h2d(typical, device=scores.device)
            scores[rows] = keep_typical(scores[rows], self.slots.typical_p.gpu[idx_mapping[rows]])
        if self.slots.xtc_probability.np[idx_mapping_np].any():
            xtc = self.slots.xtc_threshold, self.slots.xtc_probability
            threshold, probability = (column.gpu[idx_mapping] for column in xtc)
            scores = exclude_top_choices(scores, threshold, probability, self.spared_ids)
        return scores


def part(batch: InputBatch, rows: slice) -> InputBatch:
    """`batch`, with the fields that vLLM's sampler reads cut down to `rows`."""
    fields = ["idx_mapping", "idx_mapping_np", "expanded_idx_mapping", "expanded_local_pos"]
    fields += ["logits_indices", "seq_lens", "seq_lens_cpu_upper_bound"]
    count = rows.stop - rows.start
    return replace(
        batch,
        num_reqs=count,
        cu_num_logits=batch.cu_num_logits[: count + 1],
        cu_num_logits_np=batch.cu_num_logits_np[: count + 1],
        **{name: getattr(batch, name)[rows] for name in fields},
    )


def _joined(outputs: list[SamplerOutput]) -> SamplerOutput:
    if len(outputs) == 1:
        return outputs[0]
    logprobs = [o.logprobs_tensors for o in outputs if o.logprobs_tensors]
    fields = "sampled_token_ids", "num_nans", "num_sampled", "num_rejected"
    return SamplerOutput(
        logprobs_tensors=LogprobsTensors.cat(logprobs) if logprobs else None,
        **{name: torch.cat([getattr(o, name) for o in outputs]) for name in fields},
    )
