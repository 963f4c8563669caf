"""numpy and torch in place of the Triton kernels that adjust logits or report on them.

Each function keeps the arguments of the one it replaces, and is tested against it.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from conformative_server.cpu.sampling import log_total


def _bits(words: np.ndarray, count: int) -> np.ndarray:
    return np.unpackbits(words.view(np.uint8), count=count, bitorder="little").view(bool)


def apply_temperature(logits: Tensor, slots: Tensor, temperature: Tensor) -> None:
    divisor = temperature[slots, None]
    logits /= divisor.masked_fill(divisor == 0, 1)


def _drafted(token_ids: Tensor, local_pos: Tensor) -> list[np.ndarray]:
    """For each row, the draft's tokens that it follows."""
    ids = token_ids.numpy()
    return [ids[row + 1 - count : row + 1] for row, count in enumerate(local_pos.tolist())]


def apply_grammar_bitmask(
    logits: Tensor,
    _: int,
    places: Tensor,
    starts: Tensor,
    bitmask: Tensor,
    *__: Any,
    MASK_STRIDE: int,
) -> None:
    for place, words in zip(places.tolist(), bitmask.numpy(), strict=True):
        request, step = divmod(place, MASK_STRIDE)
        rows = logits[starts[request] : starts[request + 1]][step : step + 1]  # perhaps none
        rows.masked_fill_(torch.from_numpy(~_bits(words, logits.shape[1])), -torch.inf)


def apply_logit_bias(
    logits: Tensor,
    slots: Tensor,
    pos: Tensor,
    num_allowed: Tensor,
    allowed_ids: Tensor,
    num_biased: Tensor,
    biased_ids: Tensor,
    bias: Tensor,
    min_lens: Tensor,
    num_stops: Tensor,
    may_restore: Tensor,
    stop_ids: Tensor,
    check_all_masked_rows: bool = False,
) -> None:
    for row, slot, position in zip(logits.numpy(), slots.tolist(), pos.tolist(), strict=True):
        if count := num_allowed.numpy()[slot]:
            ids = allowed_ids.numpy()[slot, :count]
            kept = row[ids]
            row.fill(-np.inf)
            row[ids] = kept
        if count := num_biased.numpy()[slot]:
            row[biased_ids.numpy()[slot, :count]] += bias.numpy()[slot, :count]
        if (count := num_stops.numpy()[slot]) and position + 1 < min_lens.numpy()[slot]:
            ids = stop_ids.numpy()[slot, :count]
            stops = row[ids]
            row[ids] = -np.inf
            if (
                may_restore.numpy()[slot] and row.max() == -np.inf
            ):  # The grammar allows only a stop.
                row[ids] = stops


def bincount(
    slots: Tensor,
    all_token_ids: Tensor,
    prompt_len: Tensor,
    prefill_len: Tensor,
    prompt_bin_mask: Tensor,
    output_bin_counts: Tensor,
    max_prefill_len: int,
) -> None:
    for slot in slots.tolist():
        prompt, output = np.split(
            all_token_ids.numpy()[slot, : prefill_len[slot]], [prompt_len[slot]]
        )
        seen = np.bincount(prompt, minlength=32 * prompt_bin_mask.shape[1]) > 0
        prompt_bin_mask.numpy()[slot] = np.packbits(seen, bitorder="little").view(np.int32)
        output_bin_counts.numpy()[slot] = np.bincount(output, minlength=output_bin_counts.shape[1])


def apply_penalties(
    logits: Tensor,
    slots: Tensor,
    token_ids: Tensor,
    local_pos: Tensor,
    repetition: Tensor,
    frequency: Tensor,
    presence: Tensor,
    prompt_bin_mask: Tensor,
    output_bin_counts: Tensor,
) -> None:
    settings = torch.stack([repetition, frequency, presence], dim=1)[slots].tolist()
    for row, slot, drafted, (ratio, each, once) in zip(
        logits.numpy(), slots.tolist(), _drafted(token_ids, local_pos), settings, strict=True
    ):
        if (ratio, each, once) == (1, 0, 0):
            continue
        counts = output_bin_counts.numpy()[slot].copy()
        np.add.at(counts, drafted, 1)
        used = counts > 0
        if ratio != 1:
            ids = np.flatnonzero(used | _bits(prompt_bin_mask.numpy()[slot], len(row)))
            row[ids] *= np.where(row[ids] > 0, 1 / ratio, ratio)
        ids = np.flatnonzero(used)
        row[ids] -= each * counts[ids] + once


def apply_bad_words(
    logits: Tensor,
    slots: Tensor,
    word_ids: Tensor,
    offsets: Tensor,
    num_words: Tensor,
    all_token_ids: Tensor,
    prompt_len: Tensor,
    total_len: Tensor,
    token_ids: Tensor,
    local_pos: Tensor,
    *unused: Any,
) -> None:
    drafts = _drafted(token_ids, local_pos)
    for row, slot, drafted in zip(logits.numpy(), slots.tolist(), drafts, strict=True):
        bounds = offsets.numpy()[slot, : num_words.numpy()[slot] + 1]
        output = all_token_ids.numpy()[slot, prompt_len.numpy()[slot] : total_len.numpy()[slot]]
        output = np.append(output, drafted)
        for word in np.split(word_ids.numpy()[slot], bounds)[1:-1]:
            if np.array_equal(output[max(0, len(output) + 1 - len(word)) :], word[:-1]):
                row[word[-1]] = -np.inf


def compute_token_logprobs(logits: Tensor, token_ids: Tensor) -> Tensor:
    logits = logits.float()
    return logits.gather(1, token_ids.long()) - log_total(logits)[:, None]


def count_ranks(
    ranks: Tensor, logits: Tensor, stride: int, ids: Tensor, *unused: Any, **_: Any
) -> None:
    rows = zip(logits.float().numpy(), ids.tolist(), strict=True)
    ranks.numpy()[:] = [np.count_nonzero(row >= row[i]) for row, i in rows]


REPLACEMENTS: dict[str, Any] = {
    f"vllm.v1.worker.gpu.{name}": function
    for name, function in {
        "structured_outputs._apply_grammar_bitmask_kernel": apply_grammar_bitmask,
        "sample.gumbel.apply_temperature": apply_temperature,
        "sample.logit_bias.apply_logit_bias": apply_logit_bias,
        "sample.penalties.bincount": bincount,
        "sample.penalties.apply_penalties": apply_penalties,
        "sample.bad_words.apply_bad_words": apply_bad_words,
        "sample.logprob.compute_token_logprobs": compute_token_logprobs,
        "sample.logprob._ranks_kernel": count_ranks,
    }.items()
}
