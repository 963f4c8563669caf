"""Mixing with one trip to memory for each row, where torch makes several."""

from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from conformative_server.cpu.sampling import INF, start, weigh
from conformative_server.cpu.simd import (
    LANES,
    LIKE,
    if_above,
    kernel,
    load,
    pointer,
    store,
)


def base_shift(instruct: Tensor, base: Tensor, num_shared: int) -> Tensor:
    shift = torch.empty(instruct.shape, dtype=torch.float32)
    rows = instruct.data_ptr(), instruct.stride(0), base.data_ptr(), base.stride(0)
    _subtract(LIKE[instruct.dtype], LIKE[base.dtype], *rows, num_shared, shift.numpy())
    return shift


def mix_(scores: Tensor, shift: Tensor, weight: Tensor, control_ids: Tensor, keep: Tensor) -> None:
    _mix(*map(Tensor.numpy, (scores, shift, weight, control_ids, keep)))


def clear_dead_rows_(scores: Tensor) -> Tensor:
    peaks = scores.amax(-1)
    scores.numpy()[~np.isfinite(peaks.numpy())] = 0
    return peaks


@kernel(parallel=True)
def _subtract(
    a_like: Any,
    b_like: Any,
    a_at: int,
    a_stride: int,
    b_at: int,
    b_stride: int,
    count: int,
    out: np.ndarray,
) -> None:
    """`b - a` in each row's first `count` columns, and 0 in the rest and where `a` is -inf."""
    for r in numba.prange(len(out)):
        a, b, row = pointer(a_at, a_like), pointer(b_at, b_like), np.intp(r)
        for i in range(0, out.shape[1], LANES):
            x, y = load(a, row * a_stride + i, count - i), load(b, row * b_stride + i, count - i)
            store(start(out[row]), i, out.shape[1] - i, if_above(x, -INF, y - x, 0))


@kernel(parallel=True)
def _mix(
    rows: np.ndarray, shift: np.ndarray, weight: np.ndarray, ids: np.ndarray, keep: np.ndarray
) -> None:
    for r in numba.prange(len(rows)):
        if weight[r] > 0:
            _mix_row(rows[r], shift[r], weight[r], ids, keep[r])


@kernel
def _mix_row(
    row: np.ndarray, shift: np.ndarray, weight: float, ids: np.ndarray, keep: np.ndarray
) -> None:
    kept = [(ids[c], row[ids[c]]) for c in range(len(ids)) if keep[c] and row[ids[c]] > -np.inf]
    for token, _ in kept:
        row[token] = -np.inf
    top, mass = weigh(row, row[:0]) if kept else (0.0, 0.0)
    for i in range(0, len(row), LANES):
        n = len(row) - i
        store(start(row), i, n, load(start(row), i, n) + load(start(shift), i, n) * weight)
    if kept:
        new_top, new_mass = weigh(row, row[:0])
        rise = new_top - top + np.log(new_mass / mass) if top > -np.inf else 0.0
        for token, score in kept:
            row[token] = score + rise


REPLACEMENTS: dict[str, Any] = {
    "conformative_server.decoding.mixing.base_shift": base_shift,
    "conformative_server.decoding.mixing.mix_": mix_,
    "conformative_server.decoding.mixing.clear_dead_rows_": clear_dead_rows_,
}
