"""numpy in place of the Triton kernels that assemble each step's batch.

Each function keeps the arguments of the one it replaces, and is tested against it. Context
parallelism is out of scope.
"""

import ctypes
from typing import Any

import numpy as np
import torch
from torch import Tensor


def rows_and_places(query_start_loc: Tensor, num_reqs: int) -> tuple[np.ndarray, np.ndarray]:
    """For each token of the batch: its request's row, and its place within that request."""
    starts = query_start_loc.numpy()[: num_reqs + 1]
    rows = np.repeat(np.arange(num_reqs), np.diff(starts))
    return rows, np.arange(len(rows)) - starts[rows]


def _table(address: int, num_rows: int, stride: int) -> np.ndarray:
    """The int32 table that a kernel would reach through a pointer."""
    words = (ctypes.c_int32 * int(num_rows * stride)).from_address(address)
    return np.frombuffer(memoryview(words), np.int32).reshape(-1, stride)


def apply_write(
    output: Tensor,  # the table, or the address of each group's
    stride: Any,
    rows: Tensor,
    starts: Tensor,
    contents: Tensor,
    ends: Tensor,
    groups: Tensor | None,
    **unused: Any,
) -> None:
    values, begin = contents.numpy(), 0
    writes = zip(rows.tolist(), starts.tolist(), ends.tolist(), strict=True)
    for n, (row, start, end) in enumerate(writes):
        if groups is None:
            target = output.numpy().reshape(-1, stride)
        else:
            target = _table(output[groups[n]].item(), row + 1, stride[groups[n]].item())  # type: ignore[arg-type]
        target[row, start : start + end - begin] = values[begin:end]
        begin = end


def prepare_prefill_inputs(
    input_ids: Tensor,
    next_prefill_tokens: Tensor,  # only the drafts that a pair refuses read it
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    all_token_ids: Tensor,
    prefill_len: Tensor,
    num_computed_tokens: Tensor,
) -> None:
    rows, places = rows_and_places(query_start_loc, len(idx_mapping))
    slots = idx_mapping.numpy()[rows]
    computed = num_computed_tokens.numpy()[slots]
    (at,) = np.nonzero(computed < prefill_len.numpy()[slots])
    input_ids.numpy()[at] = all_token_ids.numpy()[slots[at], (computed + places)[at]]


def prepare_pos_seq_lens(
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    num_computed_tokens: Tensor,
    pos: Tensor,
    seq_lens: Tensor,
) -> None:
    num_reqs, lengths = len(idx_mapping), seq_lens.numpy()
    rows, places = rows_and_places(query_start_loc, num_reqs)
    computed = num_computed_tokens.numpy()[idx_mapping.numpy()]
    pos.numpy()[: len(rows)] = computed[rows] + places
    lengths[:num_reqs] = computed + np.diff(query_start_loc.numpy()[: num_reqs + 1])
    lengths[num_reqs:] = 0


def combine_sampled_and_draft_tokens(
    input_ids: Tensor,
    idx_mapping: Tensor,
    last_sampled_tokens: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    prefill_len: Tensor,
    draft_tokens: Tensor,
    cu_num_logits: Tensor,
    *unused: Any,
) -> Tensor:
    rows, places = rows_and_places(cu_num_logits, len(idx_mapping))
    slots, from_end = idx_mapping.numpy()[rows], np.diff(cu_num_logits.numpy())[rows] - places
    at = query_start_loc.numpy()[rows + 1] - from_end
    decoding = seq_lens.numpy()[rows] - from_end >= prefill_len.numpy()[slots]
    tokens = np.hstack([last_sampled_tokens.numpy().reshape(-1, 1), draft_tokens.numpy()])
    input_ids.numpy()[at[decoding]] = tokens[slots, places][decoding]
    return torch.from_numpy(at.astype(np.int64))


def gather_block_tables(
    idx_mapping: Tensor, sources: Tensor, targets: Tensor, strides: Tensor, *unused: Any, **_: Any
) -> None:
    """Copies whole rows: our attention reads only the blocks that a request holds."""
    slots = idx_mapping.numpy()
    for source, target, stride in zip(
        *map(Tensor.tolist, (sources, targets, strides)), strict=True
    ):
        _table(target, len(slots), stride)[:] = _table(source, slots.max() + 1, stride)[slots]


def compute_slot_mappings(
    max_num_tokens: int,
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    pos: Tensor,
    tables: Tensor,
    strides: Tensor,
    block_sizes: Tensor,
    enabled: Tensor,
    sharded: Tensor,
    out: Tensor,  # [num_groups, max_num_tokens]
    *unused: Any,
    PAD_ID: int,
    **_: Any,
) -> None:
    slots = idx_mapping.numpy()[rows_and_places(query_start_loc, len(idx_mapping))[0]]
    groups = zip(out.numpy(), *map(Tensor.tolist, (tables, strides, block_sizes)), strict=True)
    for mapping, table, stride, block_size in groups:
        block, place = np.divmod(pos.numpy()[: len(slots)], block_size)
        blocks = _table(table, slots.max() + 1, stride)[slots, block]
        mapping[: len(slots)] = blocks * block_size + place
        mapping[len(slots) :] = PAD_ID


def get_num_sampled_and_rejected(
    num_sampled: Tensor,
    seq_lens: Tensor,
    cu_num_logits: Tensor,
    idx_mapping: Tensor,
    prefill_len: Tensor,
    single_token: bool = False,
) -> tuple[Tensor, Tensor]:
    slots, counts = idx_mapping.numpy(), num_sampled.numpy()
    samples = seq_lens.numpy()[: len(slots)] >= prefill_len.numpy()[slots]
    counts[:] = samples * (1 if single_token else counts)
    return num_sampled, torch.from_numpy(samples * (np.diff(cu_num_logits.numpy()) - counts))


def post_update(
    idx_mapping: Tensor,  # -1 for a request that has left
    num_computed_tokens: Tensor,
    last_sampled_tokens: Tensor,
    output_bin_counts: Tensor | None,
    sampled_tokens: Tensor,
    num_sampled: Tensor,
    num_rejected: Tensor,
    query_start_loc: Tensor | None,
    all_token_ids: Tensor,
    total_len: Tensor,
    *drafts_in_a_pipeline: Any,
) -> None:
    if query_start_loc is not None:
        post_update_num_computed_tokens(idx_mapping, num_computed_tokens, query_start_loc)
    slots, counts = idx_mapping.numpy(), num_sampled.numpy() * (idx_mapping.numpy() >= 0)
    num_computed_tokens.numpy()[slots[slots >= 0]] -= num_rejected.numpy()[slots >= 0]
    for step in range(counts.max(initial=0)):
        own, tokens = slots[counts > step], sampled_tokens.numpy()[counts > step, step]
        last_sampled_tokens.numpy().ravel()[own] = tokens
        all_token_ids.numpy()[own, total_len.numpy()[own]] = tokens
        total_len.numpy()[own] += 1
        if output_bin_counts is not None:
            output_bin_counts.numpy()[own, tokens] += 1


def post_update_num_computed_tokens(
    idx_mapping: Tensor, num_computed_tokens: Tensor, query_start_loc: Tensor
) -> None:
    slots = idx_mapping.numpy()
    lengths = np.diff(query_start_loc.numpy()[: len(slots) + 1])
    num_computed_tokens.numpy()[slots[slots >= 0]] += lengths[slots >= 0]


REPLACEMENTS: dict[str, Any] = {
    f"vllm.v1.worker.gpu.{name}": function
    for name, function in {
        "buffer_utils._apply_write_kernel": apply_write,
        "block_table._gather_block_tables_kernel": gather_block_tables,
        "block_table._compute_slot_mappings_kernel": compute_slot_mappings,
        "input_batch.prepare_prefill_inputs": prepare_prefill_inputs,
        "input_batch.prepare_pos_seq_lens": prepare_pos_seq_lens,
        "input_batch.combine_sampled_and_draft_tokens": combine_sampled_and_draft_tokens,
        "input_batch.get_num_sampled_and_rejected": get_num_sampled_and_rejected,
        "input_batch.post_update": post_update,
        "input_batch.post_update_num_computed_tokens": post_update_num_computed_tokens,
    }.items()
}
