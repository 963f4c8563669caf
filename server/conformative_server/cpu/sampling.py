"""Truncation without sorting, and the draw. Each row stays in one core's cache while it is cut."""

import math
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from conformative_server.cpu.simd import (
    LANES,
    Pointer,
    Vector,
    exp,
    if_above,
    inline,
    kernel,
    lane_ids,
    largest,
    load,
    maximum,
    minimum,
    pointer,
    splat,
    store,
    total,
)

INF = np.float32(np.inf)


def apply_top_k_top_p(logits: Tensor, k: Tensor | None, p: Tensor | None) -> Tensor:
    """In place in float32. Like vLLM's GPU kernel, it keeps the lowest ids among tied ones."""
    logits = logits.float()
    num_reqs, vocab = logits.shape
    _truncate(
        logits.numpy(),
        np.full(num_reqs, vocab, np.int32) if k is None else k.numpy(),
        np.ones(num_reqs, np.float32) if p is None else p.numpy(),
    )
    return logits


def apply_min_p(logits: Tensor, slots: Tensor, min_p: Tensor) -> None:
    floor = logits.amax(-1, keepdim=True) + min_p[slots, None].log()
    logits.masked_fill_(logits < floor, -torch.inf)


def log_total(scores: Tensor) -> Tensor:
    return torch.from_numpy(_log_totals(scores.contiguous().numpy()))


def weighted_quantile(values: Tensor, weights: Tensor, share: Tensor) -> Tensor:
    rows = zip(
        values.neg().numpy(), weights.numpy(), (share * weights.sum(-1)).tolist(), strict=True
    )
    return torch.tensor([-_cut(*row)[0] for row in rows])


def gumbel_sample(
    logits: Tensor,
    slots: Tensor,
    temperature: Tensor,
    seeds: Tensor,
    pos: Tensor,
    apply_temperature: bool,
    is_drafting: bool,  # A draft gets the same noise, which `speculation` relies on.
    **unused: Any,
) -> Tensor:
    """With the noise of vLLM's float32 kernel, so a seed means the same on a CPU and a GPU."""
    rows, own = logits.float().contiguous().numpy(), temperature.numpy()[slots.numpy()]
    if apply_temperature:
        rows = rows / np.where(own > 0, own, 1)[:, None]
    return torch.from_numpy(draw(rows, own > 0, seeds.numpy()[slots.numpy()], pos.numpy()))


@inline
def start(row: np.ndarray) -> Pointer:
    return pointer(row.ctypes.data, np.float32(0))


@inline
def _logits(row: np.ndarray, i: int) -> Vector:
    """`row[i : i + LANES]`, with -inf past the end."""
    x = load(start(row), i, len(row) - i)
    return x if i + LANES <= len(row) else if_above(len(row), lane_ids(i), x, -INF)


@kernel
def weigh(row: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    """The row's largest logit and its softmax's denominator. Fills as much as `weights` holds."""
    peak = splat(-INF)
    for i in range(0, len(row), LANES):
        peak = maximum(peak, _logits(row, i))
    top, mass = largest(peak), splat(0)
    for i in range(0, len(row), LANES):
        weight = exp(_logits(row, i) - top)
        if len(weights):
            store(start(weights), i, len(weights) - i, weight)
        mass = mass + weight
    return top, total(mass)


@kernel(parallel={"numpy": False})
def _log_totals(rows: np.ndarray) -> np.ndarray:
    totals = np.empty(len(rows), np.float32)
    for r in numba.prange(len(rows)):
        top, mass = weigh(rows[r], totals[:0])
        totals[r] = top + np.log(mass)
    return totals


@kernel
def _cut(row: np.ndarray, weights: np.ndarray, target: float) -> tuple[Any, Any]:
    """The largest finite value that holds `target` with all above it, and the weight above it.

    Bisects, moving each bound onto a value that the row holds.
    """
    low, high, above = -INF, INF, np.float32(0)
    while low < high:
        # The first two passes find the smallest and the largest value.
        middle = np.float32(low if low == -INF or high == INF else low / 2 + high / 2)
        middle = high if high == INF and low > -INF else low if middle >= high else middle
        mass, next_up, next_down = splat(0), splat(INF), splat(-INF)
        for i in range(0, len(row), LANES):
            x = _logits(row, i)
            mass = mass + if_above(x, middle, load(start(weights), i, len(row) - i), 0)
            next_up = minimum(next_up, if_above(x, middle, x, INF))
            next_down = maximum(next_down, if_above(x, middle, -INF, x))
        if total(mass) >= target or middle == -INF:
            low = -largest(next_up * -1)
        else:
            high, above = largest(next_down), total(mass)
    return low, above


@kernel
def _keep(row: np.ndarray, weights: np.ndarray, target: float) -> None:
    """Mask all but the fewest best tokens that hold `target`."""
    edge, held = _cut(row, weights, target)
    for i in range(0, len(row), LANES):
        x = _logits(row, i)
        kept = if_above(edge, x, -INF, x)
        store(start(row), i, len(row) - i, kept)
        if largest(if_above(x, edge, -INF, kept)) == edge:
            for j in range(i, min(i + LANES, len(row))):
                if row[j] == edge:
                    row[j] = edge if held < target else -INF
                    held += weights[j]


@kernel
def _truncate_row(row: np.ndarray, k: int, p: float) -> None:
    weights = np.empty_like(row)
    if k < len(row):
        weights[:] = 1
        _keep(row, weights, np.float64(k))
    if p < 1:
        _keep(row, weights, np.float64(p) * weigh(row, weights)[1])


@kernel(parallel=True)
def _truncate(rows: np.ndarray, k: np.ndarray, p: np.ndarray) -> None:
    for r in numba.prange(len(rows)):
        _truncate_row(rows[r], k[r], p[r])


@inline
def _murmur(state: Any, word: Any) -> Any:
    """One round of MurmurHash3 (Appleby), on the low 32 bits."""
    word = np.uint32(np.uint32(word) * 0xCC9E2D51)
    word = np.uint32(np.uint32(word << 15 | word >> 17) * 0x1B873593)
    state = np.uint32(state ^ word)
    return np.uint32(np.uint32(state << 13 | state >> 19) * 5 + 0xE6546B64)


@inline
def _uniform(state: int, token: int) -> float:
    bits = np.uint32(_murmur(state, token) ^ 16)  # 16 bytes were hashed
    bits = np.uint32((bits ^ bits >> 16) * 0x85EBCA6B)
    bits = np.uint32((bits ^ bits >> 13) * 0xC2B2AE35)
    return (np.uint32(bits ^ bits >> 16) + 0.5) / 2**32


@kernel
def _draw_row(row: np.ndarray, noisy: bool, seed: int, position: int) -> int:
    state = _murmur(_murmur(_murmur(np.uint32(0), seed), seed >> 32), position)
    best, winner = -np.inf, 0
    for i in range(0, len(row), LANES):
        # Noise is less than -log(u), so less than 23, and less than 7 unless u is tiny.
        if largest(_logits(row, i)) + 23 * noisy <= best:
            continue
        for token in range(i, min(i + LANES, len(row))):
            score = np.float64(row[token])
            if noisy:
                u = _uniform(state, token)
                if score + (7 if u > 1e-3 else 23) <= best:
                    continue
                score -= math.log(-math.log1p(-u))
            if score > best:
                best, winner = score, token
    return winner


@kernel(parallel=True)
def draw(rows: np.ndarray, noisy: np.ndarray, seeds: np.ndarray, pos: np.ndarray) -> np.ndarray:
    winners = np.empty(len(rows), np.int64)
    for r in numba.prange(len(rows)):
        winners[r] = _draw_row(rows[r], noisy[r], seeds[r], pos[r])
    return winners


REPLACEMENTS: dict[str, Any] = {
    "vllm.v1.sample.ops.topk_topp_sampler.apply_top_k_top_p": apply_top_k_top_p,
    "vllm.v1.worker.gpu.sample.min_p.apply_min_p": apply_min_p,
    "vllm.v1.worker.gpu.sample.gumbel.gumbel_sample": gumbel_sample,
    "conformative_server.decoding.truncation.weighted_quantile": weighted_quantile,
}
