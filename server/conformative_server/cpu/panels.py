"""Matrix products for bfloat16 and int8 weights.

A decode step makes hundreds of small products. oneDNN spends 10 to 20 microseconds on setting up
each, cannot scale int8 token by token, and without AVX-512 needs the weights in float32.

Weights lie in panels of LANES output channels, [num_panels, depth, LANES] words of 32 bits. A
word holds two bfloat16 or four int8 inputs, which one of AVX-512's instructions multiplies and
adds. A CPU without it widens the two bfloat16 in its registers, so memory is read no more.
"""

from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from conformative_server.cpu.simd import (
    LANES,
    LIKE,
    kernel,
    largest,
    load,
    maximum,
    pointer,
    size_of,
    splat,
    store,
)
from conformative_server.cpu.tape import launch
from conformative_server.cpu.tile import TILE, input_like, multiply_tile

BLOCK = 120  # rows that stay in a core's cache while the panels pass
INPUT = input_like(torch.bfloat16)
ZERO = 128  # the unsigned byte that stands for an input of 0


class _Arena:
    """Hands out pieces of large blocks, which get huge pages and so stream a third faster."""

    BLOCK_WORDS = 16 << 20
    rest = torch.empty(0)

    def take(self, num_words: int) -> Tensor:
        if len(self.rest) < num_words:
            self.rest = torch.empty(max(num_words, self.BLOCK_WORDS), dtype=torch.int32)
        piece, self.rest = self.rest[:num_words], self.rest[num_words:]
        return piece


_ARENA = _Arena()


class Panels:
    """A packed weight matrix. Calling it does what `torch.nn.functional.linear` does."""

    def __init__(self, weight: Tensor, int8: bool) -> None:  # [width, inputs], a multiple of 4
        self.width = len(weight)
        if self.width % LANES:
            weight = torch.nn.functional.pad(weight, (0, 0, 0, -self.width % LANES))
        self.scales = weight.new_empty(0, dtype=torch.float32)
        if int8:
            scale = weight.abs().amax(1).float().clamp(min=1e-30) / 127
            weight = (weight / scale[:, None]).round().to(torch.int8)
            self.scales = torch.cat([scale, ZERO * weight.sum(1)])
        words = weight.view(torch.int32).unflatten(0, (-1, LANES)).transpose(1, 2)
        self.words = _ARENA.take(words.numel()).view(words.shape).copy_(words)
        self.fixed = self.words.data_ptr(), self.scales.data_ptr(), self.words.shape[1], self.width
        self.threads = numba.get_num_threads()

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        x = x.contiguous()
        out = x.new_empty(*x.shape[:-1], self.width)
        bias_at = 0 if bias is None else bias.data_ptr()
        rows = out.numel() // self.width
        addresses = x.data_ptr(), bias_at, out.data_ptr()
        launch(_multiply, LIKE[x.dtype], *addresses, rows, *self.fixed, self.threads)
        return out


@kernel(parallel={"numpy": False})
def _multiply(
    like: Any,
    x_at: int,
    bias_at: int,  # 0 for none
    out_at: int,
    rows: int,
    words_at: int,
    scales_at: int,  # 0 for bfloat16. Each channel's scale, then its sum for inputs of 0
    depth: int,
    width: int,
    threads: int,
) -> None:
    x, size = pointer(x_at, like), depth * (4 if scales_at else 2)
    distinct, twins = _distinct(pointer(x_at, np.int32(0)), rows, size * size_of(like) // 4)
    # Bytes from one row of inputs to the next. Rows a power of two apart evict one another.
    pitch = size * (1 if scales_at else size_of(INPUT)) + 64
    inputs, steps = np.empty((len(distinct), pitch), np.uint8), np.empty(len(distinct), np.float32)
    for i, row in enumerate(distinct):
        if scales_at:
            steps[i] = _quantise(x, row * size, size, inputs[i])
        else:
            own = pointer(inputs[i].ctypes.data, INPUT)
            for k in range(0, size, LANES):
                store(own, k, size - k, load(x, row * size + k, size - k))
    addresses = bias_at, out_at, words_at, scales_at
    num_panels = -(-width // LANES)
    for thread in numba.prange(threads):
        me = np.intp(thread)
        first, end = me * num_panels // threads, (me + 1) * num_panels // threads
        _multiply_panels(like, addresses, inputs, steps, distinct, twins, depth, width, first, end)


@kernel
def _distinct(x: Any, rows: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows to multiply, and for each row the next that equals it, or -1.

    A request's samples have equal rows for the prompt's last block, which the prefix cache cannot
    share, and for as long as they write the same tokens. Two hashes that collide only cost time.
    """
    distinct, count = np.empty(rows, np.intp), 0
    twins, latest = np.full(rows, -1), np.full(16 * rows + 1, -1)
    for row in range(rows):
        code = 0
        for k in range(0, size, size // 16 + 1):
            code = 31 * code + x[row * size + k]
        other, k = latest[code % len(latest)], 0
        latest[code % len(latest)] = row
        while other >= 0 and k < size and x[row * size + k] == x[other * size + k]:
            k += 1
        if k == size:
            twins[other] = row
        else:
            distinct[count], count = row, count + 1
    return distinct[:count], twins


@kernel
def _quantise(x: Any, at: int, size: int, quantised: np.ndarray) -> np.float32:
    """Returns the step from one level to the next."""
    levels, peak = np.empty(size, np.float32), splat(1e-30)
    for i in range(0, size, LANES):
        v = load(x, at + i, size - i)
        peak = maximum(peak, maximum(v, v * -1))
    step = np.float32(largest(peak) / 127)
    for i in range(0, size, LANES):
        v = load(x, at + i, size - i) * (1 / step) + (ZERO + 0.5)
        store(pointer(levels.ctypes.data, np.float32(0)), i, size - i, v)
    for i in range(size):
        quantised[i] = np.int32(levels[i])
    return step


@kernel
def _multiply_panels(
    like: Any,
    addresses: Any,
    inputs: np.ndarray,
    steps: np.ndarray,
    distinct: np.ndarray,
    twins: np.ndarray,
    depth: int,
    width: int,
    first: int,
    end: int,
) -> None:
    bias_at, out_at, words_at, scales_at = addresses
    x_at, (rows, pitch) = np.intp(inputs.ctypes.data), inputs.shape
    bias, out = pointer(bias_at, like), pointer(out_at, like)
    scales, panel_bytes = pointer(scales_at, np.float32(0)), 4 * depth * LANES
    for block in range(0, rows, BLOCK):
        num_rows = min(BLOCK, rows - block)
        num_tiles = -(-num_rows // TILE)
        for panel in range(first, end):
            panel_at, column = words_at + panel * panel_bytes, panel * LANES
            count = width - column
            for tile in range(num_tiles):
                top = block + tile * num_rows // num_tiles
                height = block + (tile + 1) * num_rows // num_tiles - top
                # While it works, each tile fetches its share of the next panel, or a page ahead.
                lead = panel_bytes + tile * panel_bytes // num_tiles if num_tiles > 1 else 4096
                x, words = (x_at + top * pitch, pitch), (panel_at, 4 * LANES, depth)
                fetch = panel_at + lead, 64 // num_tiles
                if scales_at:
                    sums = multiply_tile(np.int8(0), height, x, words, fetch)
                else:
                    sums = multiply_tile(np.uint16(0), height, x, words, fetch)
                for row in range(top, top + height):
                    y = load(sums, (row - top) * LANES, LANES)
                    if scales_at:
                        y = y - load(scales, width + -width % LANES + column, LANES)
                        y = y * load(scales, column, LANES) * steps[row]
                    if bias_at:
                        y = y + load(bias, column, count)
                    target = distinct[row]
                    while target >= 0:
                        store(out, target * width + column, count, y)
                        target = twins[target]
