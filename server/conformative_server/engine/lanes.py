"""Each tower's own positions, sequence lengths and KV slots, for prompts of unequal length.

The scheduler counts one sequence, as long as the longer prompt. The tower with the shorter one
reads its whole blocks, waits for the other to catch up, and then reads the rest:

    scheduler   | 0 1 2 3 | 4 5 6 7 | 8 9 10 11 | 12 ...     blocks of 4; prompts of 12 and 6
    it reads    | 0 1 2 3 | - - - - | - -  4  5 |  6 ...
    its blocks  | 0 1 2 3 |         | 4 5  6  7 |  8 ...

To any attention backend that is an ordinary request, with a block table that skips some blocks.
"""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.backend import subclass_attention_backend_with_overrides
from vllm.v1.attention.backends.utils import PAD_SLOT_ID
from vllm.v1.worker.gpu.input_batch import InputBatch


def obstacle(config: VllmConfig) -> str | None:
    """What keeps the towers in step, if anything does."""
    if config.model_config.is_hybrid:  # The tower that waits would take filler into its state.
        return "models that have recurrent layers"
    return "speculative decoding" if config.speculative_config else None


class Wait(NamedTuple):
    """In tokens: of one request, or as arrays of a batch."""

    after: Any = 0
    length: Any = 0

    @classmethod
    def of(cls, own_length: int, longer_length: int, block_size: int) -> Self:
        return cls((own_length - 1) // block_size * block_size, longer_length - own_length)

    def num_read(self, num_scheduled: Any) -> Any:
        """How many tokens the tower has read once the scheduler has counted `num_scheduled`."""
        return np.maximum(np.minimum(num_scheduled, self.after), num_scheduled - self.length)

    def num_timely_blocks(self, block_size: int) -> Any:
        """The tower fills any later block after the scheduler has counted it as full."""
        return (self.after + self.length) // block_size


class LaneInputs(NamedTuple):
    positions: Tensor  # [num_tokens]
    slot_mappings: dict[str, Tensor]  # [num_tokens] for each attention layer
    output_rows: Tensor  # [num_tokens]: where the tower has each row that vLLM samples from


class Lane:
    """One tower's view of the batch, in buffers that stay where a CUDA graph captured them."""

    def __init__(
        self, name: str, layers: dict[str, Any], max_num_tokens: int, device: torch.device
    ) -> None:
        self.layer_names = list(layers)
        for layer in layers.values():
            # vLLM makes a metadata builder, with buffers of its own, for each name of a backend.
            layer.attn_backend = subclass_attention_backend_with_overrides(
                name.title(), layer.attn_backend, {}
            )
            # The kernel keeps its window. The scheduler would free blocks that are still inside it.
            layer.sliding_window = None
        self._to_device = partial(async_tensor_h2d, device=device)
        self._in_order = torch.arange(max_num_tokens, device=device)
        self._output_rows = self._in_order.clone()
        self._positions = torch.zeros_like(self._in_order)
        self._slots = torch.full_like(self._in_order, PAD_SLOT_ID)

    def bind(self, block_table: Tensor, block_size: int) -> None:
        """`block_table` is the runner's, [max_num_reqs, max_num_blocks]."""
        self._table, self._block_size = torch.zeros_like(block_table), block_size
        self._seq_lens = block_table.new_zeros(len(block_table))

    def inputs(self, num_tokens: int) -> LaneInputs:
        slots = dict.fromkeys(self.layer_names, self._slots[:num_tokens])
        return LaneInputs(self._positions[:num_tokens], slots, self._output_rows[:num_tokens])

    def view(
        self, batch: InputBatch, block_table: Tensor, slots: Tensor, waits: Wait
    ) -> tuple[InputBatch, Tensor, Tensor]:
        """The same three things as this tower sees them."""
        own = replace(
            batch,
            positions=_fill(self._positions, batch.positions),
            seq_lens=_fill(self._seq_lens, batch.seq_lens),
            seq_lens_cpu_upper_bound=batch.seq_lens_cpu_upper_bound.clone(),
        )
        own_table, own_slots = _fill(self._table, block_table), _fill(self._slots, slots)
        self._output_rows.copy_(self._in_order)
        if waits.length.any():
            self._fall_behind(own, waits)
        return own, own_table, own_slots

    def _fall_behind(self, batch: InputBatch, waits: Wait) -> None:
        """Each request keeps its number of rows. Those past its last real token are filler."""
        device, size = self._to_device, self._block_size
        num_reqs, num_tokens, counts = batch.num_reqs, batch.num_tokens, batch.num_scheduled_tokens
        scheduled = batch.num_computed_tokens_np
        start, end = waits.num_read(scheduled), waits.num_read(scheduled + counts)

        lengths = batch.seq_lens_cpu_upper_bound[:num_reqs]
        lengths.copy_(torch.from_numpy(start + counts))
        self._seq_lens[:num_reqs] = device(lengths.numpy())
        requests, positions = (
            device(np.arange(num_reqs).repeat(counts)),
            batch.positions[:num_tokens],
        )
        positions -= device(scheduled - start)[requests]
        first_rows = batch.query_start_loc_np[:num_reqs]
        last_real_rows = first_rows + np.maximum(end - start - 1, 0)
        self._output_rows[batch.logits_indices] = device(last_real_rows.astype(np.int64))

        table = self._table[:num_reqs]
        blocks = torch.arange(table.shape[1], device=table.device)
        after, length, end = device(np.stack([*waits, end]))[..., None]
        shared = blocks + (blocks * size >= after) * (length // size)
        # Filler beyond the last real block reads block 0, which vLLM never hands out.
        table.copy_(table.gather(1, shared.clamp(max=len(blocks) - 1)) * (blocks * size < end))
        block = table[requests, positions // size].long()
        self._slots[:num_tokens] = (block * size + positions % size).where(block > 0, PAD_SLOT_ID)


def _fill(buffer: Tensor, values: Tensor) -> Tensor:
    return buffer[: len(values)].copy_(values)
