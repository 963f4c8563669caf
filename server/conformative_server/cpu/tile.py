"""The inner loop of a matrix product: a few rows of inputs times one panel, in LLVM's own terms."""

from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic

from conformative_server.cpu.simd import call, spread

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


@intrinsic
def multiply_tile(
    context: Any, kind: Any, x: Any, pitch: Any, panel: Any, depth: Any, ahead: Any, pace: Any
) -> Any:
    """The sums of `kind` rows in bfloat16, or `kind - TILE` in int8, as float32 [rows, LANES].

    For each cache line of weights that it reads, it fetches `pace` more bytes from `ahead`.
    """

    def emit(context: Any, b: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        result = cgutils.alloca_once(b, FLOATS, size=2 * TILE)
        done = b.append_basic_block()
        switch = b.switch(args[0], done)
        for kind in range((1 + HAS_INT8) * TILE):
            switch.add_case(kind + 1, case := b.append_basic_block())
            b.position_at_end(case)
            int8, height = divmod(kind, TILE)
            for i, total in enumerate(_accumulate(b, int8, height + 1, *args[1:])):
                b.store(b.sitofp(total, FLOATS) if int8 else total, cgutils.gep(b, result, i))
            b.branch(done)
        b.position_at_end(done)
        return b.bitcast(result, FLOATS.element.as_pointer())

    return types.CPointer(types.float32)(*[types.intp] * 7), emit


def _accumulate(b: ir.IRBuilder, int8: int, height: int, *args: ir.Value) -> list[ir.Value]:
    x, pitch, panel, depth, ahead, pace = args
    number, cursor = depth.type, cgutils.alloca_once_value(b, ahead)
    zero = ir.Constant(WORDS if int8 else FLOATS, None)
    sums = [cgutils.alloca_once_value(b, zero) for _ in range(2 * height)]

    def read(base: ir.Value, index: ir.Value, size: int, offset: int, kind: ir.Type) -> ir.Value:
        address = b.add(b.add(base, b.mul(index, number(size))), number(offset))
        return b.load(b.inttoptr(address, kind.as_pointer()), align=2)

    def step(k: ir.Value, halves: tuple[int, ...]) -> None:
        parts = [_split(b, int8, read(panel, k, 128, 64 * half, WORDS)) for half in halves]
        for _ in halves:
            line = b.inttoptr(b.load(cursor), cgutils.voidptr_t)
            call(b, "llvm.prefetch.p0", ir.VoidType(), line, *map(WORDS.element, (0, 2, 1)))
            b.store(b.add(b.load(cursor), pace), cursor)
        for part, weights in enumerate(zip(*parts, strict=True)):
            for row in range(height):
                start = b.add(x, b.mul(pitch, number(row)))
                own = read(start, k, 4 * len(parts[0]), 4 * part, weights[0].type.element)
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


def _split(b: ir.IRBuilder, int8: int, words: ir.Value) -> list[ir.Value]:
    """What the CPU can multiply: whole words, or else their two bfloat16 as float32."""
    if int8 or HAS_BFLOAT16:
        return [words]
    low, high = b.shl(words, WORDS([16] * 16)), b.and_(words, WORDS([-1 << 16] * 16))
    return [b.bitcast(low, FLOATS), b.bitcast(high, FLOATS)]


def _dot(b: ir.IRBuilder, total: ir.Value, x: ir.Value, weight: ir.Value) -> ir.Value:
    if weight.type == FLOATS:
        return call(b, "llvm.fmuladd.v16f32", FLOATS, x, weight, total)
    name = "avx512.vpdpbusd" if total.type == WORDS else "avx512bf16.dpbf16ps"
    return call(b, f"llvm.x86.{name}.512", total.type, total, x, weight)
