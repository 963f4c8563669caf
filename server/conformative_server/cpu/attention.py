"""vLLM's attention interfaces, around the kernel in `paged`."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numba
import numpy as np
import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
)
from vllm.v1.kv_cache_layout import KVCacheLayout

from conformative import UserError
from conformative_server.cpu import tape
from conformative_server.cpu.paged import plan_tiles, write_and_attend
from conformative_server.cpu.simd import LANES, LIKE
from conformative_server.cpu.tile import TILE, input_like

NO_WINDOW = 1 << 24  # float32 holds every position below this exactly


class PagedBackend(AttentionBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = list(LIKE)

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [LANES]

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        return KVCacheLayout.LBHNC, KVCacheLayout.BLHNC  # those that keep a page in one piece

    @staticmethod
    def get_impl_cls() -> type["PagedAttention"]:
        return PagedAttention

    @staticmethod
    def get_builder_cls() -> type["StepBuilder"]:
        return StepBuilder


@dataclass
class Step:
    """One step's batch, shared by the layers of one KV cache group."""

    query_start_loc: np.ndarray
    seq_lens: np.ndarray
    slot_mapping: np.ndarray
    block_table: np.ndarray
    layouts: dict[tuple[int, int], tuple[np.ndarray, np.ndarray]]

    def layout(self, group_size: int, head_size: int) -> tuple[np.ndarray, np.ndarray]:
        """The tiles and the scratch space for layers of this shape."""
        if (group_size, head_size) not in self.layouts:
            pitch = 2 * head_size + int(self.seq_lens.max()) + LANES
            self.layouts[group_size, head_size] = (
                plan_tiles(self.query_start_loc, self.seq_lens, group_size),
                np.zeros((numba.get_num_threads(), TILE, pitch), np.float32),
            )
        return self.layouts[group_size, head_size]


class StepBuilder(AttentionMetadataBuilder[Any]):
    def __init__(self, *args: Any, **kwargs: Any) -> None:  # Abstract in vLLM, but complete.
        super().__init__(*args, **kwargs)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> Step:
        batch = common_attn_metadata
        return Step(
            batch.query_start_loc.numpy()[: batch.num_reqs + 1],
            batch.seq_lens.numpy()[: batch.num_reqs],
            batch.slot_mapping.numpy()[: batch.num_actual_tokens],
            np.ascontiguousarray(batch.block_table_tensor.numpy()),
            {},
        )


class PagedAttention(AttentionImpl[Any]):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        **extras: Any,
    ) -> None:
        unsupported = {
            "ALiBi": alibi_slopes is not None,
            f"--kv-cache-dtype {kv_cache_dtype}": kv_cache_dtype != "auto",
            "heads of an odd size": head_size % 2,
            "encoder attention": attn_type != AttentionType.DECODER,
        } | {name: value is not None for name, value in extras.items()}
        if features := [name for name, present in unsupported.items() if present]:
            raise UserError(f"The CPU platform does not support {', '.join(features)}.")
        self.num_heads, self.head_size, self.scale = num_heads, head_size, scale
        self.num_kv_heads, self.kv_cache_dtype = num_kv_heads, kv_cache_dtype
        self.group_size = num_heads // num_kv_heads
        self.writes = kv_sharing_target_layer_name is None  # or reads an earlier layer's cache
        self.soft_cap = float(logits_soft_cap or 0)
        self.shape = num_kv_heads, self.group_size, head_size, sliding_window or NO_WINDOW

    def forward(
        self,
        layer: Any,
        query: Tensor,  # [num_tokens, num_heads, head_size]
        key: Tensor,  # [num_tokens, num_kv_heads, head_size]
        value: Tensor,
        kv_cache: Tensor,  # [num_blocks, num_kv_heads, LANES, 2 * head_size]
        attn_metadata: Step | None,
        output: Tensor,
        **unused: Any,
    ) -> Tensor:
        if attn_metadata is None:  # vLLM is profiling
            return output.zero_()
        query = self._packed(query)
        key, value = (self._packed(key), self._packed(value)) if self.writes else (query, query)
        tensors = (
            (LIKE[query.dtype], input_like(query.dtype)),
            tuple(map(Tensor.data_ptr, (query, key, value, kv_cache, output))),
            (query.stride(0), key.stride(0), value.stride(0), *kv_cache.stride()[:2]),
        )
        self._attend(attn_metadata, tensors)
        tape.record(self._attend_again, layer, tensors)
        return output

    def _attend(self, step: Step, tensors: Any) -> None:
        slots = step.slot_mapping if self.writes else step.slot_mapping[:0]
        batch = slots, step.block_table, *step.layout(self.group_size, self.head_size)
        write_and_attend(*tensors, self.shape, self.scale, self.soft_cap, *batch)

    def _attend_again(self, layer: Any, tensors: Any) -> None:
        steps: Any = get_forward_context().attn_metadata
        self._attend(steps[layer.layer_name], tensors)

    def _packed(self, heads: Tensor) -> Tensor:
        """Each token's heads in one piece. Tokens may lie apart, as in a fused projection."""
        return heads if heads.stride()[1:] == (self.head_size, 1) else heads.contiguous()
