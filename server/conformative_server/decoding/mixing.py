"""Mixing the base into the tokens that truncation has left. It never waits for the device."""

import torch
from torch import Tensor
from torch.nn.functional import pad


def base_shift(
    instruct: Tensor,  # [num_reqs, vocab] logits; -inf where a grammar has masked them
    base: Tensor,  # [num_reqs, base_vocab] logits
    num_shared: int,  # both models know the ids below this
) -> Tensor:  # [num_reqs, vocab] float32
    """How far the base would move each logit: `base - instruct`, or 0 where it has no say."""
    shared = instruct[:, :num_shared]
    shift = (base[:, :num_shared].float() - shared).where(shared > -torch.inf, 0)
    return pad(shift, (0, instruct.shape[1] - num_shared))


def mix_(
    scores: Tensor,  # [num_reqs, vocab] float32 logits over temperature; -inf where ruled out
    shift: Tensor,  # [num_reqs, vocab], from `base_shift`
    weight: Tensor,  # [num_reqs], (1 - gamma) / temperature
    control_ids: Tensor,  # [num_control]
    keep: Tensor,  # [num_reqs, num_control] bool
) -> None:
    """Add `weight * shift` to `scores` in place, except that kept tokens keep their probability."""
    control = scores[:, control_ids]
    scores[:, control_ids] = control.masked_fill(keep, -torch.inf)
    before = scores.logsumexp(-1)
    # A row that does not mix takes nothing from the base, not even a NaN.
    scores.addcmul_(shift.where(weight[:, None] > 0, 0), weight[:, None])
    # Kept tokens rise by as much as all the others did together. NaN means there are no others.
    rise = (scores.logsumexp(-1) - before).nan_to_num_(nan=0.0)
    scores[:, control_ids] = torch.where(keep, control + rise[:, None], scores[:, control_ids])


def mix_base_(
    scores: Tensor, instruct: Tensor, base: Tensor, num_shared: int, *shares: Tensor
) -> None:
    mix_(scores, base_shift(instruct, base, num_shared), *shares)


# Step by step, torch would go over the scores some twenty times.
fused_mix_base_ = torch.compile(mix_base_, dynamic=True)


def clear_dead_rows_(
    scores: Tensor,  # [num_reqs, vocab] float32 logits
) -> Tensor:  # [num_reqs]
    """Each row's largest score. Where that is not finite the row is zeroed, so no kernel chokes."""
    peaks = scores.amax(-1)
    scores.masked_fill_(~peaks.isfinite()[:, None], 0)
    return peaks
