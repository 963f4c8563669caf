"""Vectors of 32 floats for numba, which will not vectorise exp, bfloat16 or a tile by itself.

LLVM maps a vector onto whatever registers the machine has. Memory is reached through pointers to
float32 or to bfloat16, which numba sees as uint16; arithmetic is always in float32. A scalar is
accepted wherever a vector is.
"""

import operator
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any
from unittest.mock import patch

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from conformative_server.cpu import kernel_cache

LANES = 32
CACHE = kernel_cache()

Vector = Any
Pointer = Any
# A kernel takes tensors as addresses, far cheaper than as arrays, and one of these for their type.
LIKE = {torch.float32: np.float32(0), torch.bfloat16: np.uint16(0)}

inline: Callable[..., Any] = numba.njit(forceinline=True, error_model="numpy")

F32 = ir.VectorType(ir.FloatType(), LANES)
I32 = ir.VectorType(ir.IntType(32), LANES)
I16 = ir.VectorType(ir.IntType(16), LANES)


def kernel(function: Any = None, **options: Any) -> Any:
    """`numba.njit`, cached in our own folder or not at all."""
    if function is None:
        return partial(kernel, **options)
    with suppress(OSError):
        CACHE.mkdir(parents=True)
    with patch.object(numba.config, "CACHE_DIR", str(CACHE)):
        return numba.njit(function, cache=os.access(CACHE, os.W_OK), error_model="numpy", **options)


class VectorType(types.Type):
    pass


VECTOR = VectorType("Vector")
register_model(VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, F32))


def _all(kind: ir.VectorType, value: float) -> ir.Constant:
    return ir.Constant(kind, [value] * LANES)


def spread(b: ir.IRBuilder, scalar: ir.Value, lanes: int = LANES) -> ir.Value:
    vector = ir.Constant(ir.VectorType(scalar.type, lanes), ir.Undefined)
    vector = b.insert_element(vector, scalar, ir.IntType(32)(0))
    return b.shuffle_vector(vector, vector, ir.Constant(ir.VectorType(I32.element, lanes), None))


def call(b: ir.IRBuilder, name: str, result: ir.Type, *args: ir.Value, **flags: Any) -> ir.Value:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return b.call(cgutils.get_or_insert_function(b.module, signature, name), args, **flags)


def _vectors(context: Any, b: ir.IRBuilder, signature: Any, args: Any) -> list[ir.Value]:
    return [
        arg if kind == VECTOR else spread(b, context.cast(b, arg, kind, types.float32))
        for arg, kind in zip(args, signature.args, strict=True)
    ]


def _operation(emit: Callable[..., ir.Value], result: Any = VECTOR) -> Callable[..., Any]:
    """A function for kernels that `emit(builder, *vectors)` implements."""

    def operation(*args: Any) -> Any:
        raise NotImplementedError("only inside kernels")

    type_callable(operation)(lambda context: lambda a, b=None, c=None, d=None: result)
    lower_builtin(operation, types.VarArg(types.Any))(
        lambda context, b, signature, args: emit(b, *_vectors(context, b, signature, args))
    )
    return operation


def _operator(function: Any, instruction: str) -> None:
    type_callable(function)(lambda context: lambda a, b: VECTOR if a == VECTOR else None)
    lower_builtin(function, VectorType, types.Any)(
        lambda context, b, signature, args: getattr(b, instruction)(
            *_vectors(context, b, signature, args), flags=["contract"]
        )
    )


_operator(operator.add, "fadd")
_operator(operator.sub, "fsub")
_operator(operator.mul, "fmul")
_operator(operator.truediv, "fdiv")

splat = _operation(lambda b, x: x)
maximum = _operation(lambda b, x, y: b.select(b.fcmp_ordered(">", x, y), x, y))
minimum = _operation(lambda b, x, y: b.select(b.fcmp_ordered("<", x, y), x, y))
# if_above(x, y, then, otherwise) is `then if x > y else otherwise`, lane by lane.
if_above = _operation(lambda b, x, y, p, q: b.select(b.fcmp_ordered(">", x, y), p, q))
lane_ids = _operation(lambda b, first: b.fadd(first, ir.Constant(F32, list(range(LANES)))))
total = _operation(
    lambda b, x: call(
        b, "llvm.vector.reduce.fadd.v32f32", F32.element, F32.element(0), x, fastmath=["reassoc"]
    ),
    types.float32,
)
largest = _operation(
    lambda b, x: call(b, "llvm.vector.reduce.fmax.v32f32", F32.element, x, fastmath=["nnan"]),
    types.float32,
)
_round = _operation(lambda b, x: call(b, "llvm.rint.v32f32", F32, x))
_two_to_the = _operation(
    lambda b, n: b.bitcast(b.shl(b.add(b.fptosi(n, I32), _all(I32, 127)), _all(I32, 23)), F32)
)


@inline
def exp(x: Vector) -> Vector:
    """Good to float32's last bits. 0 below -87, where the result would be a slow denormal."""
    y = minimum(maximum(x, -87), 88)
    n = _round(y * 1.4426950408889634)
    r = y - n * 0.693359375 + n * 2.1219444005469057e-4  # y - n ln 2, with ln 2 in two parts
    series = ((((r * (1 / 720) + 1 / 120) * r + 1 / 24) * r + 1 / 6) * r + 0.5) * r * r + r + 1
    return if_above(x, -87, series * _two_to_the(n), 0)


@intrinsic
def pointer(context: Any, address: Any, like: Any) -> Any:
    kind = types.CPointer(like)
    return kind(types.intp, like), lambda c, b, _, args: b.inttoptr(args[0], c.get_value_type(kind))


@intrinsic
def size_of(context: Any, like: Any) -> Any:
    """In bytes."""
    return types.intp(like), lambda c, *_: c.get_constant(types.intp, like.bitwidth // 8)


def _access(b: ir.IRBuilder, base: ir.Value, offset: ir.Value, count: ir.Value, kind: Any) -> Any:
    """The vector's address and type in memory, whether it is whole, and the mask if it is not."""
    stored = F32 if kind.dtype == types.float32 else I16
    address = b.bitcast(b.gep(base, [offset]), stored.as_pointer())
    lanes = spread(b, b.trunc(count, I32.element))
    mask = b.icmp_signed("<", ir.Constant(I32, list(range(LANES))), lanes)
    return address, stored, b.icmp_signed(">=", count, count.type(LANES)), mask


def _masked(action: str, stored: ir.VectorType) -> str:
    return f"llvm.masked.{action}.v32{'f32' if stored == F32 else 'i16'}.p0"


@intrinsic
def load(context: Any, source: Any, offset: Any, count: Any) -> Any:
    """`source[offset:]`, with zeros in the lanes from `count` on."""

    def emit(context: Any, b: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        address, stored, whole, mask = _access(b, args[0], args[1], args[2], source)
        result = cgutils.alloca_once(b, stored)
        with b.if_else(whole, likely=True) as (then, otherwise):
            with then:
                b.store(b.load(address, align=2), result)
            with otherwise:
                operands = address, I32.element(2), mask, _all(stored, 0)
                b.store(call(b, _masked("load", stored), stored, *operands), result)
        x = b.load(result)
        return x if stored == F32 else b.bitcast(b.shl(b.zext(x, I32), _all(I32, 16)), F32)

    return VECTOR(source, types.intp, types.intp), emit


@intrinsic
def store(context: Any, target: Any, offset: Any, count: Any, vector: Any) -> Any:
    """Write the first `count` lanes to `target[offset:]`, rounding bfloat16 to nearest even."""

    def emit(context: Any, b: ir.IRBuilder, signature: Any, args: Any) -> None:
        address, stored, whole, mask = _access(b, args[0], args[1], args[2], target)
        x = args[3]
        if stored == I16:
            bits = b.bitcast(x, I32)
            half = b.add(b.and_(b.lshr(bits, _all(I32, 16)), _all(I32, 1)), _all(I32, 0x7FFF))
            x = b.trunc(b.lshr(b.add(bits, half), _all(I32, 16)), I16)
        with b.if_else(whole, likely=True) as (then, otherwise):
            with then:
                b.store(x, address, align=2)
            with otherwise:
                call(b, _masked("store", stored), ir.VoidType(), x, address, I32.element(2), mask)

    return types.void(target, types.intp, types.intp, VECTOR), emit
