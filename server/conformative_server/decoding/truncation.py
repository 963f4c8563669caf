"""The two truncations that vLLM lacks: typical sampling (Meister et al., 2023) and XTC."""

import torch
from torch import Tensor


def keep_typical(
    scores: Tensor,  # [num_reqs, vocab] float32 logits
    mass: Tensor,  # [num_reqs], in (0, 1)
) -> Tensor:  # [num_reqs, vocab]
    """Keep the tokens whose surprisal is nearest to the entropy, until they hold `mass`."""
    logprobs = scores.log_softmax(-1)
    probs = scores.softmax(-1)
    entropy = -(probs * logprobs).nansum(-1, keepdim=True)
    distance = logprobs.add_(entropy).abs_()
    limit = weighted_quantile(distance, probs, mass)
    return scores.masked_fill(distance > limit[:, None], -torch.inf)


def weighted_quantile(
    values: Tensor,  # [num_reqs, vocab] float32, not negative
    weights: Tensor,  # [num_reqs, vocab] float32
    share: Tensor,  # [num_reqs]
) -> Tensor:  # [num_reqs]
    """The least value that, with all smaller ones, holds `share` of its row's weight.

    Floats that are not negative order as their bits do, so three histograms find the answer's
    bits from the top down, with no sort.
    """
    bits = values.view(torch.int32)
    found = bits.new_zeros(len(bits), 1)
    missing = (share * weights.sum(-1))[:, None]
    for low, width in (20, 11), (10, 10), (0, 10):
        in_play = bits >> (low + width) == found
        digits = (bits >> low & (1 << width) - 1).long()
        histogram = weights.new_zeros(len(bits), 1 << width)
        running = histogram.scatter_add_(1, digits, weights * in_play).cumsum(-1)
        missing = missing.minimum(running[:, -1:])  # rounding may leave the total just short
        digit = (running < missing).sum(-1, keepdim=True)
        below = running.gather(1, (digit - 1).clamp(min=0)) * (digit > 0)
        missing = missing - below
        found = found << width | digit.int()
    return found[:, 0].view(torch.float32)


def exclude_top_choices(
    scores: Tensor,  # [num_reqs, vocab] float32 logits
    threshold: Tensor,  # [num_reqs]
    probability: Tensor,  # [num_reqs]
    spared_ids: Tensor,  # [num_spared]; a row that would lose one of these loses nothing
) -> Tensor:  # [num_reqs, vocab]
    """With `probability`, drop all but the least likely of the tokens that reach `threshold`.

    No coin is tossed: the result is the average of the two outcomes, which draws the same tokens.
    """
    probs = scores.softmax(-1)
    last = probs.where(probs >= threshold[:, None], 1).amin(-1, keepdim=True)
    top = probs > last
    top &= ~top[:, spared_ids].any(-1, keepdim=True)
    chance, remaining = probability[:, None], (probs * ~top).sum(-1, keepdim=True)
    return scores + torch.where(top, 1 - chance, 1 - chance + chance / remaining).log()
