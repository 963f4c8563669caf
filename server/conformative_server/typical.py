"""Typical sampling (Meister et al., 2023), the one truncation that vLLM lacks. Needs only torch."""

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
