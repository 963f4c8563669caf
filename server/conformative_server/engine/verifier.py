"""Speculation: vLLM's rejection sampler checks each draft against the mixed distribution."""

from typing import Any, override

import torch
from torch import Tensor
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.sample.output import SamplerOutput
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler

from conformative_server.engine.sampler import PairSampler, with_failures
from conformative_server.pair.sizing import CHUNK_SCORES


class Verifier(RejectionSampler):
    """It gets its scores from `PairSampler.apply_sampling_params`, as an ordinary draw does."""

    sampler: PairSampler

    @override
    def __call__(self, logits: Tensor, batch: InputBatch, draft_logits: Any) -> SamplerOutput:
        output = super().__call__(logits, batch, draft_logits)
        return with_failures(output, self.sampler.end_step()[batch.cu_num_logits[:-1]])

    @override
    def _verify_in_chunks(self, logits: Tensor, batch: InputBatch, *args: Any) -> tuple[Any, ...]:
        *drafts, _, logprobs_dims = args
        limit = max(1, CHUNK_SCORES // logits.shape[1])
        sampled, counts, *rest = super()._verify_in_chunks(
            logits, batch, *drafts, limit, logprobs_dims
        )
        # Accept nothing from a row that has no token to draw. Should the reply come to that row,
        # it is the first of the next step, where it fails the request.
        rows = torch.arange(len(logits), device=logits.device)
        owners = torch.bucketize(rows, batch.cu_num_logits[1:], right=True)
        ends = batch.expanded_local_pos.clamp(min=1).where(self.sampler.failures < 0, len(logits))
        return sampled, counts.scatter_reduce(0, owners, ends.to(counts.dtype), "amin"), *rest
