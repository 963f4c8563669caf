"""Token sequences of any lengths, as padded batches."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

DEVICE = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
_BATCH_TOKENS = 2048


def batches(
    sequences: Sequence[Sequence[int]], pad_id: int
) -> Iterator[tuple[list[int], Tensor, Tensor]]:  # rows, ids [rows, width], mask [rows, width]
    """Longest first, so that little is padding."""
    order = sorted(range(len(sequences)), key=lambda row: -len(sequences[row]))
    while order:
        size = max(1, _BATCH_TOKENS // len(sequences[order[0]]))
        rows, order = order[:size], order[size:]
        ids = [torch.tensor(sequences[row]) for row in rows]
        mask = pad_sequence([torch.ones_like(row) for row in ids], batch_first=True)
        yield rows, pad_sequence(ids, True, pad_id).to(DEVICE), mask.to(DEVICE)
