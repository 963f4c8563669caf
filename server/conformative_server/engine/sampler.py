"""vLLM's sampler, with the base mixed in between truncation and the draw."""

from dataclasses import replace
from math import ceil
from typing import Any, override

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

    @override
    def add_request(self, req_idx: int, sampling_params: SamplingParams) -> None:
        super().add_request(req_idx, sampling_params)
        self.needs_logits_processing[req_idx] = True  # so that we always get a float32 copy
        self.sampling_states.min_p.np[req_idx] = 0  # vLLM would apply it before we could mix
        self.sampling_states.top_p.np[req_idx] = max(sampling_params.top_p, MIN_MASS)

    def begin_step(self, logits: Tensor, base_logits: Tensor | None, batch: InputBatch) -> None:
        """`base_logits` is None if no request reads the base."""
        self._base_logits, self._offset = base_logits, logits.storage_offset()
        self._slots_np = batch.idx_mapping_np.repeat(np.diff(batch.cu_num_logits_np))
        self.failures = logits.new_zeros(len(logits), dtype=torch.int32)

    def end_step(self) -> Tensor:  # [num_rows]
        """For each row 0, or why it had no token to draw."""
        self._base_logits = None
        return self.failures

    @override
    def __call__(self, logits: Tensor, batch: InputBatch) -> SamplerOutput:
        """Sample a chunk of rows at a time: the KV cache gets what the peak of memory leaves."""
        # Sampling masks of different widths cannot be joined.
        count = 1 if self.return_sampling_mask else ceil(logits.numel() / CHUNK_SCORES)
        outputs = []
        for i in range(count):
            rows = slice(i * len(logits) // count, (i + 1) * len(logits) // count)
            outputs.append(
                super().__call__(logits[rows], part(batch, rows) if count > 1 else batch)
            )
        return with_failures(_joined(outputs), self.end_step())

    @override
    def get_logprobs_dims(self, idx_mapping_np: np.ndarray) -> tuple[int, int] | None:
        """The whole batch's, so that the chunks' can be joined."""
        return super().get_logprobs_dims(self._slots_np)

    @override
    def sample(self, logits: Tensor, *batch: Any, **unused: Any) -> tuple[Tensor, Tensor]:
        """The sampled ids, and the scores whose softmax they were drawn from."""
        scores, states = self.apply_sampling_params(logits, *batch), self.sampling_states
        slots, _, _, positions, *_ = batch
        sampled = gumbel_sample(
            scores,
            slots,
            states.temperature.gpu,
            states.seeds.gpu,
            positions,
            apply_temperature=False,
            is_drafting=False,
            use_fp64=self.use_fp64_gumbel,
        )
        return sampled, scores

    @override
    def apply_sampling_params(self, logits: Tensor, *batch: Any) -> Tensor:
        """One decoding step up to the draw, for some of this step's rows."""
        slots, _, _, positions, token_ids, *_ = batch
        first_row = (logits.storage_offset() - self._offset) // logits.stride(0)
        rows, plans = slice(first_row, first_row + len(logits)), self.slots
        slots_np = self._slots_np[rows]

        def mix(weight: Tensor) -> None:
            assert self._base_logits is not None
            keep = plans.keep_control.gpu[slots, None] | self.unknown_to_base
            base = self._base_logits[rows]
            self.mix_base_(scores, logits, base, self.num_shared, weight, self.control_ids, keep)

        scores = super().apply_sampling_params(logits, *batch, skip_top_k_top_p=True)
        weight = plans.weight.gpu[slots]
        if self.spans:
            generated = positions >= self.req_states.prefill_len.gpu[slots]
            inside = self.spans.advance(slots, positions, token_ids, generated)
            weight *= ~inside | plans.mix_reasoning.gpu[slots]

        mixes, first = plans.weight.np[slots_np] > 0, plans.mix_first.np[slots_np]
        if (mixes & first).any():
            mix(weight * plans.mix_first.gpu[slots])
        peaks = clear_dead_rows_(scores)
        scores = self._truncate(scores, slots, slots_np)
        if (mixes & ~first).any():
            mix(weight * ~plans.mix_first.gpu[slots])
            peaks = clear_dead_rows_(scores).where(peaks.isfinite(), peaks)
        self.failures[rows] = ~peaks.isfinite() * torch.where(
            peaks.isneginf(), NO_TOKEN, NOT_FINITE
        )
        return scores

    def _truncate(self, scores: Tensor, slots: Tensor, slots_np: np.ndarray) -> Tensor:
        """Min-p, top-k, top-p, typical sampling, then XTC, each on what the one before has left."""
        plans = self.slots
        if plans.min_p.np[slots_np].any():
            apply_min_p(scores, slots, plans.min_p.gpu)
        scores = self.sampling_states.apply_top_k_top_p(scores, slots, slots_np)
        if len(typical := np.flatnonzero(plans.typical_p.np[slots_np] < 1)):
            rows = async_tensor_h2d(typical, device=scores.device)
            scores[rows] = keep_typical(scores[rows], plans.typical_p.gpu[slots[rows]])
        if plans.xtc_probability.np[slots_np].any():
            xtc = plans.xtc_threshold.gpu[slots], plans.xtc_probability.gpu[slots]
            scores = exclude_top_choices(scores, *xtc, self.spared_ids)
        return scores


def with_failures(output: SamplerOutput, failures: Tensor) -> SamplerOutput:  # [num_reqs]
    counted = 0 if output.num_nans is None else output.num_nans
    return replace(output, num_nans=failures.where(failures < 0, counted))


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
    counts = [o.num_nans for o in outputs if o.num_nans is not None]
    fields = "sampled_token_ids", "num_sampled", "num_rejected"
    return SamplerOutput(
        logprobs_tensors=LogprobsTensors.cat(logprobs) if logprobs else None,
        num_nans=torch.cat(counts) if counts else None,
        **{name: torch.cat([getattr(o, name) for o in outputs]) for name in fields},
    )
