"""Causal attention over a paged KV cache, for any head size and grouping.

A page holds LANES tokens of one KV head: the keys transposed, [head_size, LANES], so that one
vector scores a whole page, and then the values, [LANES, head_size].

The work is cut into tiles of up to four (token, query head) rows that share a KV head. A tile
reads each page once and keeps its four sums in registers. So that memory never idles, it fetches
its values while it reads its keys, and the next tile's keys while it reads its values.
"""

from typing import Any

import numba
import numpy as np

from conformative_server.cpu.simd import (
    LANES,
    Pointer,
    exp,
    if_above,
    inline,
    kernel,
    lane_ids,
    largest,
    load,
    maximum,
    pointer,
    prefetch,
    splat,
    store,
    total,
)

TILE = 4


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
    like: Any,
    addresses: tuple[int, ...],  # of query, key, value, cache, output
    strides: tuple[int, ...],  # between tokens of query, key, value; between blocks, KV heads
    shape: tuple[int, ...],  # KV heads, query heads for each, head size, window
    scale: float,
    soft_cap: float,  # 0 for none
    slot_mapping: np.ndarray,  # [num_tokens]
    block_table: np.ndarray,  # [num_reqs, max_blocks]
    tiles: np.ndarray,
    scratch: np.ndarray,  # [num_threads, TILE, head_size + longest sequence, in whole pages]
) -> None:
    num_threads = len(scratch)
    for thread in numba.prange(num_threads):
        _write(like, addresses, strides, shape, slot_mapping, np.intp(thread), num_threads)
    for thread in numba.prange(num_threads):
        me = np.intp(thread)
        _attend(like, addresses, strides, shape, scale, soft_cap, block_table, tiles, scratch, me)


@kernel
def _write(
    like: Any, addresses: Any, strides: Any, shape: Any, slots: np.ndarray, me: int, threads: int
) -> None:
    key, value = pointer(addresses[1], like), pointer(addresses[2], like)
    cache = pointer(addresses[3], like)
    _, key_stride, value_stride, block_stride, head_stride = strides
    num_kv_heads, _, size, _ = shape
    for token in range(me * len(slots) // threads, (me + 1) * len(slots) // threads):
        block, place = divmod(slots[token], LANES)
        for head in range(num_kv_heads if block >= 0 else 0):
            page = block * block_stride + head * head_stride
            for d in range(size):
                cache[page + d * LANES + place] = key[token * key_stride + head * size + d]
            for d in range(0, size, LANES):
                x = load(value, token * value_stride + head * size + d, size - d)
                store(cache, page + (LANES + place) * size + d, size - d, x)


@kernel
def _attend(
    like: Any,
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
    query, cache = pointer(addresses[0], like), pointer(addresses[3], like)
    out = pointer(addresses[4], like)
    query_stride, _, _, block_stride, head_stride = strides
    num_kv_heads, group_size, size, window = shape
    # Each of the tile's rows has its scaled query, then a score for each position.
    work, pitch = pointer(scratch[me].ctypes.data, np.float32(0)), scratch.shape[2]

    # Tiles differ in cost, so threads take them in turn rather than in runs.
    num_tasks = num_kv_heads * len(tiles)
    for task in range(me, num_tasks, len(scratch)):
        kv_head, tile = divmod(task, len(tiles))
        next_head, next_tile = divmod(min(task + len(scratch), num_tasks - 1), len(tiles))
        request, first_row, num_rows = tiles[tile, 0], tiles[tile, 1], tiles[tile, 2]
        to_position = tiles[tile, 3]
        start = max(0, first_row // group_size + to_position + 1 - window)
        end = (first_row + num_rows - 1) // group_size + to_position + 1
        first_page, end_page = start // LANES, (end + LANES - 1) // LANES

        for r in range(num_rows):
            token, member = divmod(first_row + r, group_size)
            source = token * query_stride + (kv_head * group_size + member) * size
            for d in range(0, size, LANES):
                store(work, r * pitch + d, size - d, load(query, source + d, size - d) * scale)

        for page in range(first_page, end_page):
            keys = table[request, page] * block_stride + kv_head * head_stride
            a, b, c, e = _product(work, 0, pitch, cache, keys, LANES, size, LANES, size * LANES)
            at = size + page * LANES
            store(work, at, LANES, a)
            store(work, at + pitch, LANES, b)
            store(work, at + 2 * pitch, LANES, c)
            store(work, at + 3 * pitch, LANES, e)

        for r in range(num_rows):
            position = (first_row + r) // group_size + to_position
            _softmax(work, r * pitch + size, first_page, end_page, position, window, soft_cap)

        for d in range(0, size, LANES):
            a = b = c = e = splat(0)
            for page in range(first_page, end_page):
                values = table[request, page] * block_stride + kv_head * head_stride
                values += size * LANES + d
                at, count = size + page * LANES, min(LANES, end - page * LANES)
                keys = table[tiles[next_tile, 0], page] * block_stride + next_head * head_stride
                ahead = keys + d - values
                sums = _product(work, at, pitch, cache, values, size, count, size - d, ahead)
                a, b, c, e = a + sums[0], b + sums[1], c + sums[2], e + sums[3]
            for r in range(num_rows):
                token, member = divmod(first_row + r, group_size)
                target = ((token * num_kv_heads + kv_head) * group_size + member) * size + d
                store(out, target, size - d, a if r == 0 else b if r == 1 else c if r == 2 else e)


@inline
def _product(
    left: Pointer,  # [TILE, depth], from `at`, rows `pitch` apart
    at: int,
    pitch: int,
    right: Pointer,  # [depth, width], from `start`, rows `stride` apart
    start: int,
    stride: int,
    depth: int,
    width: int,
    ahead: int,  # fetch what lies this far on, to be read next
) -> Any:
    a = b = c = e = splat(0)
    for k in range(depth):
        prefetch(right, start + k * stride + ahead)
        x = load(right, start + k * stride, width)
        a = a + x * left[at + k]
        b = b + x * left[at + pitch + k]
        c = c + x * left[at + 2 * pitch + k]
        e = e + x * left[at + 3 * pitch + k]
    return a, b, c, e


@inline
def _softmax(
    work: Pointer, at: int, first_page: int, end_page: int, position: int, window: int, cap: float
) -> None:
    """Turn one row's scores into weights, zero outside `(position - window, position]`."""
    span = range(first_page * LANES, end_page * LANES, LANES)
    peak = splat(-np.inf)
    for t in span:
        x = load(work, at + t, LANES)
        if cap:
            x = splat(cap) - splat(2 * cap) / (exp(x * (2 / cap)) + 1)  # cap * tanh(x / cap)
        ahead = lane_ids(t - position)
        x = if_above(ahead, 0, -np.inf, if_above(ahead, -window, x, -np.inf))
        store(work, at + t, LANES, x)
        peak = maximum(peak, x)
    top, weight = largest(peak), splat(0)
    for t in span:
        x = exp(load(work, at + t, LANES) - top)
        store(work, at + t, LANES, x)
        weight = weight + x
    factor = 1 / total(weight)
    for t in span:
        store(work, at + t, LANES, load(work, at + t, LANES) * factor)
