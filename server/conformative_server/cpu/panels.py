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
    splat,
    store,
)
from conformative_server.cpu.tape import launch
from conformative_server.cpu.tile import HAS_BFLOAT16, TILE, multiply_tile

BLOCK = 120  # rows that stay in a core's cache while the panels pass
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
    widens = not (HAS_BFLOAT16 or scales_at)
    # Bytes from one row of inputs to the next. Rows a power of two apart evict one another.
    pitch = 8 * depth + 64 if widens else 4 * depth
    converted = np.empty((rows if widens or scales_at else 0, pitch), np.uint8)
    source = np.intp(converted.ctypes.data) if len(converted) else x_at
    steps = np.empty(rows if scales_at else 0, np.float32)
    if scales_at:
        _quantise(pointer(x_at, like), converted, steps)
    elif widens:
        _widen(pointer(x_at, like), converted, 2 * depth)
    addresses = source, pitch, bias_at, out_at, words_at, scales_at
    num_panels = -(-width // LANES)
    for thread in numba.prange(threads):
        me = np.intp(thread)
        first, end = me * num_panels // threads, (me + 1) * num_panels // threads
        _multiply_panels(like, addresses, steps, rows, depth, width, first, end)
    converted[:0] = 0  # numba would free it after its last use, before the threads had read it.


@kernel
def _widen(x: Any, widened: np.ndarray, size: int) -> None:
    for row in range(len(widened)):
        floats = pointer(widened[row].ctypes.data, np.float32(0))
        for i in range(0, size, LANES):
            store(floats, i, size - i, load(x, row * size + i, size - i))


@kernel
def _quantise(x: Any, quantised: np.ndarray, steps: np.ndarray) -> None:
    size = quantised.shape[1]
    levels = np.empty(size, np.float32)
    for row in range(len(steps)):
        peak = splat(1e-30)
        for i in range(0, size, LANES):
            v = load(x, row * size + i, size - i)
            peak = maximum(peak, maximum(v, v * -1))
        steps[row] = largest(peak) / 127
        for i in range(0, size, LANES):
            v = load(x, row * size + i, size - i) * (1 / steps[row]) + (ZERO + 0.5)
            store(pointer(levels.ctypes.data, np.float32(0)), i, size - i, v)
        for i in range(size):
            quantised[row, i] = np.int32(levels[i])


@kernel
def _multiply_panels(
    like: Any,
    addresses: Any,
    steps: np.ndarray,
    rows: int,
    depth: int,
    width: int,
    first: int,
    end: int,
) -> None:
    x_at, pitch, bias_at, out_at, words_at, scales_at = addresses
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
                kind = height + TILE * (scales_at > 0)
                rows_at, ahead = x_at + top * pitch, panel_at + lead
                sums = multiply_tile(kind, rows_at, pitch, panel_at, depth, ahead, 64 // num_tiles)
                for row in range(top, top + height):
                    y = load(sums, (row - top) * LANES, LANES)
                    if scales_at:
                        y = y - load(scales, width + -width % LANES + column, LANES)
                        y = y * load(scales, column, LANES) * steps[row]
                    if bias_at:
                        y = y + load(bias, column, count)
                    store(out, row * width + column, count, y)
