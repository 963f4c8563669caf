"""numpy and torch in place of the Triton kernels that feed a draft model and check its tokens."""

from typing import Any

import torch
from torch import Tensor

from conformative_server.cpu.batch import rows_and_places
from conformative_server.cpu.sampling import gumbel_sample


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
    _: Any,
    token_ids: Tensor,  # [num_rows]: the last token, then the proposals
    starts: Tensor,
    positions: Tensor,
    slots: Tensor,
    row_slots: Tensor,
    places: Tensor,
    temperature: Tensor,
    seeds: Tensor,
    num_steps: int,
    *unused: Any,
    **__: Any,
) -> tuple[Tensor, Tensor]:
    """Draw each row as if there were no draft, and keep the tokens up to the first that differs.

    The draft drew with the same noise, so it agrees nearly as often as vLLM's kernel would accept,
    and a seed gives the same reply however many tokens were drafted.
    """
    drawn = gumbel_sample(scores, row_slots, temperature, seeds, positions, False, False)
    rows = torch.from_numpy(rows_and_places(starts, len(slots))[0])
    sampled = drawn.new_zeros(len(slots), num_steps + 1).index_put_((rows, places), drawn)
    ends = (places + 1).where(drawn != token_ids.roll(-1), num_steps + 1)
    return sampled, starts.diff().scatter_reduce(0, rows, ends, "amin")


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
