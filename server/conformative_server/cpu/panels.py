"""Matrix products on AVX-512's dot-product instructions, for bfloat16 and int8 weights.

A decode step makes hundreds of small products. oneDNN spends 10 to 20 microseconds on setting up
each, and cannot scale int8 token by token.

Weights lie in panels of LANES output channels, [num_panels, depth, LANES] words of 32 bits. A
word holds two bfloat16 or four int8 inputs, which one instruction multiplies and adds.
"""

from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic
from torch import Tensor

from conformative_server.cpu.simd import (
    LANES,
    LIKE,
    call,
    kernel,
    largest,
    load,
    maximum,
    pointer,
    splat,
    spread,
    store,
)
from conformative_server.cpu.tape import launch

TILE = 12  # rows whose sums fit in the registers
BLOCK = 10 * TILE  # rows that stay in a core's cache while the panels pass
ZERO = 128  # the unsigned byte that stands for an input of 0

_FEATURES = (numba.config.CPU_FEATURES or get_host_cpu_features()).split(",")
HAS_INT8 = "+avx512vnni" in _FEATURES
HAS_BFLOAT16 = HAS_INT8 and "+avx512bf16" in _FEATURES
HAS_AMX = "+amx-bf16" in _FEATURES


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
    quantised = np.empty((rows if scales_at else 0, 4 * depth), np.uint8)
    steps = np.empty(len(quantised), np.float32)
    _quantise(pointer(x_at, like), quantised, steps)
    source = np.intp(quantised.ctypes.data) if scales_at else x_at
    addresses = source, bias_at, out_at, words_at, scales_at
    num_panels = -(-width // LANES)
    for thread in numba.prange(threads):
        me = np.intp(thread)
        first, end = me * num_panels // threads, (me + 1) * num_panels // threads
        _multiply_panels(like, addresses, steps, rows, depth, width, first, end)
    quantised[:0] = 0  # numba would free it after its last use, before the threads had read it.


@kernel
def _quantise(x: Any, quantised: np.ndarray, steps: np.ndarray) -> None:
    size = quantised.shape[1]
    levels = np.empty(size if len(steps) else 0, np.float32)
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
    x_at, bias_at, out_at, words_at, scales_at = addresses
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
                rows_at, ahead = x_at + 4 * top * depth, panel_at + lead
                sums = _tile(kind, rows_at, panel_at, depth, ahead, 64 // num_tiles)
                for row in range(top, top + height):
                    y = load(sums, (row - top) * LANES, LANES)
                    if scales_at:
                        y = y - load(scales, width + -width % LANES + column, LANES)
                        y = y * load(scales, column, LANES) * steps[row]
                    if bias_at:
                        y = y + load(bias, column, count)
                    store(out, row * width + column, count, y)


@intrinsic
def _tile(context: Any, kind: Any, x: Any, panel: Any, depth: Any, ahead: Any, pace: Any) -> Any:
    """The sums of `kind` rows in bfloat16, or `kind - TILE` in int8, as float32 [rows, LANES]."""
    words, floats = ir.VectorType(ir.IntType(32), 16), ir.VectorType(ir.FloatType(), 16)

    def emit(context: Any, b: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        result = cgutils.alloca_once(b, floats, size=2 * TILE)
        done = b.append_basic_block()
        switch = b.switch(args[0], done)
        for kind in range(0 if HAS_BFLOAT16 else TILE, 2 * TILE):
            switch.add_case(kind + 1, case := b.append_basic_block())
            b.position_at_end(case)
            int8, height = divmod(kind, TILE)
            for i, total in enumerate(accumulate(b, int8, height + 1, *args[1:])):
                b.store(b.sitofp(total, floats) if int8 else total, cgutils.gep(b, result, i))
            b.branch(done)
        b.position_at_end(done)
        return b.bitcast(result, floats.element.as_pointer())

    def accumulate(b: ir.IRBuilder, int8: int, height: int, *args: ir.Value) -> list[ir.Value]:
        x, panel, depth, ahead, pace = args

        def at(base: ir.Value, index: ir.Value, size: int, kind: ir.Type) -> ir.Value:
            return b.inttoptr(b.add(base, b.mul(index, index.type(size))), kind.as_pointer())

        zero = ir.Constant(words if int8 else floats, None)
        sums = [cgutils.alloca_once_value(b, zero) for _ in range(2 * height)]
        with cgutils.for_range(b, depth) as loop:
            k = loop.index
            lines = [b.add(b.add(k, k), k.type(half)) for half in (0, 1)]
            weights = [b.load(at(panel, line, 64, words), align=4) for line in lines]
            for line in lines:
                target = at(ahead, b.mul(line, pace), 1, ir.IntType(8))
                call(b, "llvm.prefetch.p0", ir.VoidType(), target, *map(words.element, (0, 2, 1)))
            for row in range(height):
                word = at(x, b.add(k, b.mul(depth, k.type(row))), 4, words.element)
                inputs = spread(b, b.load(word, align=2), words.count)
                for total, weight in zip(sums[2 * row :], weights, strict=False):
                    b.store(dot(b, b.load(total), inputs, weight), total)
        return [b.load(total) for total in sums]

    def dot(b: ir.IRBuilder, total: ir.Value, x: ir.Value, weight: ir.Value) -> ir.Value:
        name = "avx512.vpdpbusd" if total.type == words else "avx512bf16.dpbf16ps"
        return call(b, f"llvm.x86.{name}.512", total.type, total, x, weight)

    return types.CPointer(types.float32)(*[types.intp] * 6), emit
