"""The inner loop of a matrix product: a few rows of inputs times one panel, in LLVM's own terms."""

from typing import Any

import numba
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic

from conformative_server.cpu.simd import LIKE, call, spread

_FEATURES = (numba.config.CPU_FEATURES or get_host_cpu_features()).split(",")
HAS_INT8 = "+avx512vnni" in _FEATURES
HAS_BFLOAT16 = HAS_INT8 and "+avx512bf16" in _FEATURES
HAS_AMX = "+amx-bf16" in _FEATURES

# A panel is two vectors wide. The registers hold the sums of TILE rows for one half of it, and of
# ABREAST rows for both. Above that, the halves take turns.
TILE, ABREAST = (12, 12) if "+avx512f" in _FEATURES else (6, 2)
SPARE_ROWS = TILE * 4 // 3  # about as many as are multiplied in the time that weights take to read
TURN = 64  # words of depth, few enough that the second half finds its inputs in the nearest cache

WORDS, FLOATS = ir.VectorType(ir.IntType(32), 16), ir.VectorType(ir.FloatType(), 16)


def input_like(dtype: torch.dtype) -> Any:
    """How the inputs must be stored for a panel of this type."""
    return LIKE[dtype if HAS_BFLOAT16 else torch.float32]


@intrinsic
def multiply_tile(context: Any, like: Any, height: Any, x: Any, panel: Any, fetch: Any) -> Any:
    """The sums of up to TILE rows, as float32 [height, LANES].

    `x` is an address and the bytes from one row to the next. `panel` is the same for rows of LANES
    words, and then their number. A word holds as many values `like` that one as fit. `fetch` is an
    address to prefetch from, and how many bytes for each cache line of the panel.
    """

    def emit(context: Any, b: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        result = cgutils.alloca_once(b, FLOATS, size=2 * TILE)
        numbers = [number for group in args[2:] for number in cgutils.unpack_tuple(b, group)]
        done = b.append_basic_block()
        switch = b.switch(args[1], done)
        for height in range(1, TILE + 1) if like != types.int8 or HAS_INT8 else ():
            switch.add_case(height, case := b.append_basic_block())
            b.position_at_end(case)
            for i, total in enumerate(_accumulate(b, like, height, *numbers)):
                floats = b.sitofp(total, FLOATS) if total.type == WORDS else total
                b.store(floats, cgutils.gep(b, result, i))
            b.branch(done)
        b.position_at_end(done)
        return b.bitcast(result, FLOATS.element.as_pointer())

    pair, triple = types.UniTuple(types.intp, 2), types.UniTuple(types.intp, 3)
    return types.CPointer(types.float32)(like, types.intp, pair, triple, pair), emit


def _accumulate(b: ir.IRBuilder, like: Any, height: int, *args: ir.Value) -> list[ir.Value]:
    x, pitch, panel, stride, depth, ahead, pace = args
    number, cursor = depth.type, cgutils.alloca_once_value(b, ahead)
    zero = ir.Constant(WORDS if like == types.int8 else FLOATS, None)
    sums = [cgutils.alloca_once_value(b, zero) for _ in range(2 * height)]

    def read(base: ir.Value, index: ir.Value, size: Any, offset: int, kind: ir.Type) -> ir.Value:
        address = b.add(b.add(base, b.mul(index, size)), number(offset))
        return b.load(b.inttoptr(address, kind.as_pointer()), align=2)

    def step(k: ir.Value, halves: tuple[int, ...]) -> None:
        parts = [_split(b, like, read(panel, k, stride, 64 * half, WORDS)) for half in halves]
        for _ in halves:
            line = b.inttoptr(b.load(cursor), cgutils.voidptr_t)
            call(b, "llvm.prefetch.p0", ir.VoidType(), line, *map(WORDS.element, (0, 2, 1)))
            b.store(b.add(b.load(cursor), pace), cursor)
        for part, weights in enumerate(zip(*parts, strict=True)):
            for row in range(height):
                start = b.add(x, b.mul(pitch, number(row)))
                own = read(start, k, number(4 * len(parts[0])), 4 * part, weights[0].type.element)
                for half, weight in zip(halves, weights, strict=True):
                    total = sums[2 * row + half]
                    b.store(_dot(b, b.load(total), spread(b, own, WORDS.count), weight), total)

    if height <= ABREAST:
        with cgutils.for_range(b, depth) as loop:
            step(loop.index, (0, 1))
    else:
        with cgutils.for_range_slice(b, number(0), depth, number(TURN)) as (start, _):
            stop = call(b, "llvm.smin.i64", number, b.add(start, number(TURN)), depth)
            for half in 0, 1:
                with cgutils.for_range(b, stop, start) as loop:
                    step(loop.index, (half,))
    return [b.load(total) for total in sums]


def _split(b: ir.IRBuilder, like: Any, words: ir.Value) -> list[ir.Value]:
    """What the CPU can multiply: whole words, or else their two bfloat16 as float32."""
    if like == types.float32:
        return [b.bitcast(words, FLOATS)]
    if like == types.int8 or HAS_BFLOAT16:
        return [words]
    low, high = b.shl(words, WORDS([16] * 16)), b.and_(words, WORDS([-1 << 16] * 16))
    return [b.bitcast(low, FLOATS), b.bitcast(high, FLOATS)]


def _dot(b: ir.IRBuilder, total: ir.Value, x: ir.Value, weight: ir.Value) -> ir.Value:
    if weight.type == FLOATS:
        return call(b, "llvm.fmuladd.v16f32", FLOATS, x, weight, total)
    name = "avx512.vpdpbusd" if total.type == WORDS else "avx512bf16.dpbf16ps"
    return call(b, f"llvm.x86.{name}.512", total.type, total, x, weight)
