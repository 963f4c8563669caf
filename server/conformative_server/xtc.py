"""XTC, "exclude top choices": the truncation that cuts from the top. Needs only torch."""

import torch
from torch import Tensor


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
