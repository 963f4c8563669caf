"""The small operations between matrix products, one kernel each instead of a dozen torch calls."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.model_executor.custom_op import op_registry_oot
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.model_executor.models.transformers.fusers.rms_norm import TPAwareRMSNorm
from vllm.triton_utils.dispatcher import register_kernels

from conformative_server.cpu import linear
from conformative_server.cpu.simd import (
    LANES,
    LIKE,
    exp,
    kernel,
    load,
    pointer,
    splat,
    store,
    total,
)
from conformative_server.cpu.tape import launch


def select(eager: bool) -> None:
    """Choose the layers of the next model. The compiler can trace none of our kernels."""
    pack = linear.prepack if eager else linear.leave_unpacked
    register_kernels({"vllm.model_executor.layers.utils.dispatch_cpu_unquantized_gemm": pack})
    for fused in FusedRMSNorm, FusedTPAwareRMSNorm, FusedSiluAndMul, FusedRotaryEmbedding:
        stock: Any = fused.__bases__[0]
        op_registry_oot.pop(stock.__name__, None)
        if eager:
            stock.register_oot(fused)


class FusedRMSNorm(RMSNorm):
    def forward(self, x: Tensor, residual: Tensor | None = None) -> Any:
        """Adds `x` to `residual` in place, as vLLM's CUDA kernel does."""
        weight = self.weight
        if self.variance_size_override or weight.dtype != x.dtype:
            return self.forward_native(x, residual)
        x = x.contiguous()
        out, shape = torch.empty_like(x), (x.numel(), self.hidden_size)
        if residual is None:
            addresses = x.data_ptr(), 0, weight.data_ptr(), out.data_ptr()
        else:
            residual = residual.contiguous()
            addresses = x.data_ptr(), residual.data_ptr(), weight.data_ptr(), out.data_ptr()
        launch(_rms_norm, LIKE[x.dtype], *addresses, *shape, self.variance_epsilon)
        return out if residual is None else (out, residual)


class FusedTPAwareRMSNorm(TPAwareRMSNorm, FusedRMSNorm):
    """For the models that vLLM runs through Transformers."""


@kernel
def _rms_norm(
    like: Any,
    x_at: int,
    sum_at: int,
    weight_at: int,
    out_at: int,
    size: int,
    width: int,
    eps: float,
) -> None:
    x, weight, out = pointer(x_at, like), pointer(weight_at, like), pointer(out_at, like)
    source = pointer(sum_at if sum_at else x_at, like)
    for row in range(0, size, width):
        squares = splat(0)
        for i in range(0, width, LANES):
            n = width - i
            if sum_at:
                store(source, row + i, n, load(source, row + i, n) + load(x, row + i, n))
            v = load(source, row + i, n)
            squares = squares + v * v
        factor = 1 / np.sqrt(total(squares) / width + eps)
        for i in range(0, width, LANES):
            n = width - i
            store(out, row + i, n, load(source, row + i, n) * factor * load(weight, i, n))


class FusedSiluAndMul(SiluAndMul):
    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling():  # vLLM shares one instance between a process's models.
            return self.forward_native(x)
        x, width = x.contiguous(), x.shape[-1] // 2
        out = x.new_empty(*x.shape[:-1], width)
        launch(_silu_and_mul, LIKE[x.dtype], x.data_ptr(), out.data_ptr(), out.numel(), width)
        return out


@kernel
def _silu_and_mul(like: Any, x_at: int, out_at: int, size: int, width: int) -> None:
    x, out = pointer(x_at, like), pointer(out_at, like)
    for row in range(0, size, width):
        for i in range(0, width, LANES):
            n = width - i
            gate, up = load(x, 2 * row + i, n), load(x, 2 * row + width + i, n)
            store(out, row + i, n, gate * up / (exp(gate * -1) + 1))


class FusedRotaryEmbedding(RotaryEmbedding):
    def forward(self, positions: Tensor, query: Tensor, key: Tensor | None = None) -> Any:
        """Rotates in place, as vLLM's CUDA kernel does."""
        table = self.cos_sin_cache
        usual = self.is_neox_style and table.dtype == query.dtype and positions.dtype == torch.int64
        if key is None or not (usual and query.stride()[1:] == key.stride()[1:] == (1,)):
            return self.forward_native(positions, query, key)
        like, angles = LIKE[query.dtype], (positions.data_ptr(), table.data_ptr(), self.rotary_dim)
        for heads in query, key:
            layout = *heads.shape, heads.stride(0), self.head_size
            launch(_rotate, like, heads.data_ptr(), *layout, *angles)
        return query, key


@kernel
def _rotate(
    like: Any,
    x_at: int,
    num_tokens: int,
    width: int,
    stride: int,
    head_size: int,
    positions_at: int,
    table_at: int,  # [max_position, rotary_dim]: cosines, then sines
    rotary_dim: int,
) -> None:
    x, table = pointer(x_at, like), pointer(table_at, like)
    positions, half = pointer(positions_at, np.int64(0)), rotary_dim // 2
    for token in range(num_tokens):
        for i in range(0, half, LANES):
            n, angle = half - i, positions[token] * rotary_dim + i
            cos, sin = load(table, angle, n), load(table, angle + half, n)
            for at in range(token * stride + i, token * stride + width, head_size):
                a, b = load(x, at, n), load(x, at + half, n)
                store(x, at, n, a * cos - b * sin)
                store(x, at + half, n, b * cos + a * sin)
