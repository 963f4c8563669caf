"""Causal attention over a paged KV cache, for any even head size and any grouping.

A page holds LANES tokens of one KV head, laid out so that `multiply_tile` reads it as it does
weights. With `pack` values to a word, those are the values, [LANES / pack, head_size, pack], and
then the keys, [head_size / pack, LANES, pack].

The work is cut into tiles of (token, query head) rows that share a KV head. So that memory never
idles, a tile fetches its values while it reads its keys, and the next tile's keys while it reads
its values.
"""

from typing import Any

import numba
import numpy as np

from conformative_server.cpu.simd import (
    LANES,
    exp,
    if_above,
    inline,
    kernel,
    lane_ids,
    largest,
    load,
    maximum,
    pointer,
    size_of,
    splat,
    store,
    total,
)
from conformative_server.cpu.tile import TILE, multiply_tile


def plan_tiles(
    query_start_loc: np.ndarray,  # [num_reqs + 1]
    seq_lens: np.ndarray,  # [num_reqs]
    group_size: int,  # query heads for each KV head
) -> np.ndarray:  # [num_tiles, 4]
    """Each tile's request, first row, number of rows, and position minus token index.

    A row is `token * group_size + head within the group`.
    """
    row_starts = query_start_loc.astype(np.int64) * group_size
    counts = -(-np.diff(row_starts) // TILE)
    request = np.repeat(np.arange(len(counts)), counts)
    within = np.arange(len(request)) - (np.cumsum(counts) - counts)[request]
    first = row_starts[request] + TILE * within
    num_rows = np.minimum(row_starts[request + 1] - first, TILE)
    to_position = seq_lens - query_start_loc[1:]
    return np.stack([request, first, num_rows, to_position[request]], axis=1)


@kernel(parallel={"fusion": False})  # Every key must be written before any is read.
def write_and_attend(
    likes: tuple[Any, Any],  # the tensors' type, and its `input_like`
    addresses: tuple[int, ...],  # of query, key, value, cache, output
    strides: tuple[int, ...],  # between tokens of query, key, value; between blocks, KV heads
    shape: tuple[int, ...],  # KV heads, query heads for each, head size, window
    scale: float,
    soft_cap: float,  # 0 for none
    slot_mapping: np.ndarray,  # [num_tokens]
    block_table: np.ndarray,  # [num_reqs, max_blocks]
    tiles: np.ndarray,
    scratch: np.ndarray,  # [num_threads, TILE, 2 * head_size + longest sequence, in whole pages]
) -> None:
    num_threads = len(scratch)
    for thread in numba.prange(num_threads):
        _write(likes[0], addresses, strides, shape, slot_mapping, np.intp(thread), num_threads)
    for thread in numba.prange(num_threads):
        me = np.intp(thread)
        _attend(likes, addresses, strides, shape, scale, soft_cap, block_table, tiles, scratch, me)


@kernel
def _write(
    like: Any, addresses: Any, strides: Any, shape: Any, slots: np.ndarray, me: int, threads: int
) -> None:
    key, value = pointer(addresses[1], like), pointer(addresses[2], like)
    cache, pack = pointer(addresses[3], like), 4 // size_of(like)
    _, key_stride, value_stride, block_stride, head_stride = strides
    num_kv_heads, _, size, _ = shape
    for token in range(len(slots)):
        block, place = divmod(slots[token], LANES)
        for head in range((me + block) % threads, num_kv_heads if block >= 0 else 0, threads):
            page = block * block_stride + head * head_stride
            values, keys = page + (place - place % pack) * size, page + LANES * size + place * pack
            k, v = token * key_stride + head * size, token * value_stride + head * size
            for d in range(size):
                # A word is read whole, so its last half must not keep an earlier request's NaN.
                cache[values + d * pack + pack - 1] = 0
                cache[values + d * pack + place % pack] = value[v + d]
                cache[keys + (d - d % pack) * LANES + d % pack] = key[k + d]


@kernel
def _attend(
    likes: Any,
    addresses: Any,
    strides: Any,
    shape: Any,
    scale: float,
    soft_cap: float,
    table: np.ndarray,
    tiles: np.ndarray,
    scratch: np.ndarray,
    me: int,
) -> None:
    like, input_like = likes
    query, out, item = pointer(addresses[0], like), pointer(addresses[4], like), size_of(like)
    query_stride, _, _, block_stride, head_stride = strides
    num_kv_heads, group_size, size, window = shape
    half = LANES * size * item  # bytes of a page's values, or of its keys
    # Each of the tile's rows has its query, its output, and then a score for each position.
    work_at, pitch = np.intp(scratch[me].ctypes.data), scratch.shape[2]
    work, totals = pointer(work_at, np.float32(0)), np.empty(TILE, np.float32)

    def page_at(tile: int, kv_head: int, page: int) -> int:
        block = table[tiles[tile, 0], page]
        return addresses[3] + item * (block * block_stride + kv_head * head_stride)

    # Tiles differ in cost, so threads take them in turn rather than in runs.
    num_tasks = num_kv_heads * len(tiles)
    for task in range(me, num_tasks, len(scratch)):
        kv_head, tile = divmod(task, len(tiles))
        next_head, next_tile = divmod(min(task + len(scratch), num_tasks - 1), len(tiles))
        first_row, num_rows, to_position = tiles[tile, 1], tiles[tile, 2], tiles[tile, 3]
        start = max(0, first_row // group_size + to_position + 1 - window)
        end = (first_row + num_rows - 1) // group_size + to_position + 1
        pages = range(start // LANES, (end + LANES - 1) // LANES)

        for r in range(num_rows):
            token, member = divmod(first_row + r, group_size)
            source = token * query_stride + (kv_head * group_size + member) * size
            own = pointer(work_at + 4 * r * pitch, input_like)
            for d in range(0, size, LANES):
                store(own, d, size - d, load(query, source + d, size - d))
                store(work, r * pitch + size + d, size - d, splat(0))

        for page in pages:
            values = page_at(tile, kv_head, page)
            keys = values + half, 4 * LANES, size * item // 4
            sums = multiply_tile(like, num_rows, (work_at, 4 * pitch), keys, (values, 64))
            for r in range(num_rows):
                scores = load(sums, r * LANES, LANES) * scale
                store(work, r * pitch + 2 * size + page * LANES, LANES, scores)

        for r in range(num_rows):
            position = (first_row + r) // group_size + to_position
            row_at = work_at + 4 * (r * pitch + 2 * size)
            totals[r] = _weigh(row_at, input_like, pages, position, window, soft_cap)

        for page in pages:
            weights = work_at + 8 * size + page * LANES * size_of(input_like), 4 * pitch
            depth = (min(LANES, end - page * LANES) * item + 3) // 4
            for d in range(0, size, LANES):
                panel = page_at(tile, kv_head, page) + 4 * d, 4 * size, depth
                fetch = page_at(next_tile, next_head, page) + half + d * LANES * item, 64
                sums = multiply_tile(like, num_rows, weights, panel, fetch)
                for r in range(num_rows):
                    at, count = r * pitch + size + d, size - d
                    store(work, at, count, load(work, at, count) + load(sums, r * LANES, LANES))

        for r in range(num_rows):
            token, member = divmod(first_row + r, group_size)
            target = ((token * num_kv_heads + kv_head) * group_size + member) * size
            for d in range(0, size, LANES):
                y = load(work, r * pitch + size + d, size - d) * (1 / totals[r])
                store(out, target + d, size - d, y)


@inline
def _weigh(at: int, like: Any, pages: range, position: int, window: int, cap: float) -> float:
    """Turn a row's scores into weights, zero outside `(position - window, position]`; their sum."""
    scores, weights, peak = pointer(at, np.float32(0)), pointer(at, like), splat(-np.inf)
    for page in pages:
        t = page * LANES
        x = load(scores, t, LANES)
        if cap:
            x = splat(cap) - splat(2 * cap) / (exp(x * (2 / cap)) + 1)  # cap * tanh(x / cap)
        if not position - window < t <= position - LANES:
            ahead = lane_ids(t - position)
            x = if_above(ahead, 0, -np.inf, if_above(ahead, -window, x, -np.inf))
        store(scores, t, LANES, x)
        peak = maximum(peak, x)
    top, weight = largest(peak), splat(0)
    for page in pages:
        x = exp(load(scores, page * LANES, LANES) - top)
        store(weights, page * LANES, LANES, x)
        weight = weight + x
    return total(weight)
