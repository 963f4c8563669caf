"""Mixing with one trip to memory for each row, where torch makes several."""

from typing import Any

import numba
import numpy as np
from torch import Tensor

from conformative_server.cpu.sampling import INF, start, weigh
from conformative_server.cpu.simd import LANES, LIKE, if_above, kernel, load, pointer, store


def mix_base_(
    scores: Tensor, instruct: Tensor, base: Tensor, num_shared: int, *shares: Any
) -> None:
    towers = ((LIKE[x.dtype], x.data_ptr(), x.stride(0)) for x in (instruct, base))
    _mix(scores.numpy(), *towers, num_shared, *map(Tensor.numpy, shares))


def clear_dead_rows_(scores: Tensor) -> Tensor:
    peaks = scores.amax(-1)
    scores.numpy()[~np.isfinite(peaks.numpy())] = 0
    return peaks


@kernel(parallel=True)
def _mix(
    rows: np.ndarray,
    instruct: Any,  # an example of its type, its address and its stride
    base: Any,
    num_shared: int,
    weight: np.ndarray,
    ids: np.ndarray,
    keep: np.ndarray,
) -> None:
    for r in numba.prange(len(rows)):
        if weight[r] > 0:
            _mix_row(rows[r], np.intp(r), instruct, base, num_shared, weight[r], ids, keep[r])


@kernel
def _mix_row(
    row: np.ndarray, r: int, a: Any, b: Any, count: int, weight: float, ids: Any, keep: Any
) -> None:
    kept = [(ids[c], row[ids[c]]) for c in range(len(ids)) if keep[c] and row[ids[c]] > -np.inf]
    for token, _ in kept:
        row[token] = -np.inf
    top, mass = weigh(row, row[:0]) if kept else (0.0, 0.0)
    instruct, base = pointer(a[1], a[0]), pointer(b[1], b[0])
    for i in range(0, count, LANES):
        n = count - i
        x, y = load(instruct, r * a[2] + i, n), load(base, r * b[2] + i, n)
        store(start(row), i, n, load(start(row), i, n) + if_above(x, -INF, y - x, 0) * weight)
    if kept:
        new_top, new_mass = weigh(row, row[:0])
        rise = new_top - top + np.log(new_mass / mass) if top > -np.inf else 0.0
        for token, score in kept:
            row[token] = score + rise


REPLACEMENTS: dict[str, Any] = {
    "conformative_server.decoding.mixing.mix_base_": mix_base_,
    "conformative_server.decoding.mixing.clear_dead_rows_": clear_dead_rows_,
}
