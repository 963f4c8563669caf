"""numpy and torch in place of the Triton kernels that feed a draft model and check its tokens."""

from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from conformative_server.cpu.batch import rows_and_places
from conformative_server.cpu.sampling import draw

COIN_SALT = 1 << 29  # keeps the noise that accepts a token apart from the noise that draws one


def expand_idx_mapping(slots: Tensor, _: int, starts: Tensor, *unused: Any, **__: Any) -> Any:
    rows, places = map(torch.from_numpy, rows_and_places(starts, len(slots)))
    return slots[rows], places.int()


def gather_draft_sampled(
    ids: Tensor, positions: Tensor, at: Tensor, slots: Tensor, places: Tensor, prefill_len: Tensor
) -> tuple[Tensor, Tensor]:
    placeholders = (places > 0) & (positions[at] - places < prefill_len[slots])
    return ids[at].masked_fill(placeholders, -1), positions[at]


def prepare_draft_inputs(
    input_buffers: Any,
    input_batch: Any,
    last_sampled: Tensor,
    num_rejected: Tensor,
    expanded_input_ids: Tensor,
    expanded_positions: Tensor,
    last_token_indices: Tensor,
    max_num_reqs: int,
    max_model_len: int,
) -> int:
    """The draft model reads the tokens that were accepted, then the one just sampled."""
    batch, count = input_batch, input_batch.num_reqs
    before = batch.query_start_loc[: count + 1]
    starts = before + torch.arange(count + 1)
    rows, places = map(torch.from_numpy, rows_and_places(starts, count))
    sampled_at = starts[1:] - 1 - num_rejected[:count]
    ids = batch.input_ids[(before[rows] + places).clamp(max=batch.num_tokens - 1)]
    expanded_input_ids[: len(rows)] = ids * (starts[rows] + places < sampled_at[rows])
    expanded_input_ids[sampled_at] = last_sampled.flatten()[batch.idx_mapping].int()
    positions = batch.positions[before[rows]] + places
    expanded_positions[: len(rows)] = positions.clamp(max=max_model_len - 1)
    input_buffers.query_start_loc.fill_(len(rows))[: count + 1] = starts
    input_buffers.seq_lens.zero_()[:count] = (batch.seq_lens[:count] + 1).clamp(max=max_model_len)
    last_token_indices.zero_()[:count] = sampled_at
    return len(rows)


def rejection_sample(
    scores: Tensor,  # [num_rows, vocab]
    drafts: Any,  # its `values` are the draft's logits; None if it proposed without sampling
    token_ids: Tensor,  # [num_rows]: the last token, then the proposals
    starts: Tensor,
    positions: Tensor,
    slots: Tensor,
    _: Tensor,
    __: Tensor,
    temperature: Tensor,
    seeds: Tensor,
    num_steps: int,
    *unused: Any,
    draft_temperature: Tensor,
    **___: Any,
) -> tuple[Tensor, Tensor]:
    """Leviathan et al. (2023). It draws from the same distribution as vLLM's, with other noise."""
    ids, counts = token_ids.tolist(), torch.zeros(len(slots), dtype=torch.int32)
    sampled = torch.zeros(len(slots), num_steps + 1, dtype=torch.int64)

    def pick(weights: Tensor, position: int) -> int:
        noise = np.array([noisy]), seeds[slot, None].numpy(), np.array([position])
        return int(draw(weights.log()[None].numpy(), *noise)[0])

    for request, (start, end) in enumerate(pairwise(starts.tolist())):
        noisy = bool(temperature[slot := int(slots[request])])
        for step, row in enumerate(range(start, end)):
            p, position = scores[row].float().softmax(0), int(positions[row])
            proposal = ids[row + 1] if row + 1 < end else -1
            if noisy and proposal >= 0:
                q = torch.zeros_like(p).index_fill_(0, token_ids[row + 1].long(), 1)
                if drafts is not None and draft_temperature[slot]:
                    q = (
                        drafts.values[slot, step, : len(p)] / draft_temperature[slot, None]
                    ).softmax(0)
                odds = torch.stack([(q[proposal] - p[proposal]).relu(), p[proposal]])
                token = (
                    proposal if pick(odds, position + COIN_SALT) else pick((p - q).relu(), position)
                )
            else:
                token = pick(p, position)
            sampled[request, step], counts[request] = token, step + 1
            if token != proposal:
                break
    return sampled, counts


def flatten_sampled(
    out: Tensor, sampled: Tensor, _: int, counts: Tensor, starts: Tensor, **__: Any
) -> None:
    for row, count, start in zip(sampled, counts, starts, strict=False):
        out[start : start + count] = row[:count]


SPECULATION = "vllm.v1.worker.gpu.spec_decode"
REPLACEMENTS: dict[str, Any] = {
    "vllm.v1.worker.gpu.input_batch.expand_idx_mapping": expand_idx_mapping,
    f"{SPECULATION}.rejection_sampler.gather_draft_sampled": gather_draft_sampled,
    f"{SPECULATION}.rejection_sampler._flatten_sampled_kernel": flatten_sampled,
    f"{SPECULATION}.rejection_sampler_utils.rejection_sample": rejection_sample,
    f"{SPECULATION}.standalone_ar.speculator.prepare_prefill_inputs": prepare_draft_inputs,
}
