"""The pair's hooks into vLLM's model runner: what each tower reads, and the logits to sample."""

from typing import Any, override

import torch
from torch import Tensor
from vllm import SamplingParams
from vllm.config import CUDAGraphMode, VllmConfig, get_layers_from_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.v1.core.sched.output import NewRequestData
from vllm.v1.worker.gpu.block_table import BlockTables
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_states.default import DefaultModelState
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.states import RequestState
from vllm.v1.worker.utils import AttentionGroup

from conformative_server import hooks
from conformative_server.engine.lanes import Lane, obstacle
from conformative_server.engine.plan import Plan
from conformative_server.engine.readings import Readings
from conformative_server.engine.sampler import PairSampler, part
from conformative_server.engine.slots import Slots
from conformative_server.engine.spans import SpanTracker
from conformative_server.engine.towers import Towers
from conformative_server.engine.verifier import Verifier


class PairState(DefaultModelState):
    model: Any
    sampler: PairSampler  # on the last pipeline stage only
    batch: InputBatch  # the step in progress
    idle_tower: str | None = None  # no request in that step reads it

    @override
    def __init__(
        self, vllm_config: VllmConfig, model: Any, encoder_cache: Any, device: torch.device
    ) -> None:
        super().__init__(vllm_config, model, encoder_cache, device)
        self.towers = towers = Towers.of(self.model_config)
        self.vocabulary = vocabulary = towers.vocabulary
        self.slots = Slots(self.max_num_reqs, towers.pair.has_base)
        sizes = vocabulary.size, self.max_num_reqs, 1 + vllm_config.num_speculative_tokens
        self.spans = SpanTracker(vocabulary.spans, *sizes, device) if vocabulary.spans else None
        width = self.model_config.get_vocab_size()
        self.readings = Readings(vocabulary, width, self.max_num_tokens, device)

        # Only `base_prompt` parts the towers' positions, and only `base_only` idles the instruct.
        exposed = towers.pair.expose_base
        parted = exposed and not obstacle(vllm_config)
        self.lanes = {tower: self._lane(tower) for tower in ("instruct", "base") if parted}
        self.towers_that_may_idle = ["base", "instruct"] if exposed else ["base"]
        # A pipeline's stage sends both towers' activations on.
        if vllm_config.parallel_config.pipeline_parallel_size > 1 or not towers.pair.has_base:
            self.towers_that_may_idle = []
        hooks.install(worker=True)

    def _lane(self, tower: str) -> Lane:
        layers = get_layers_from_vllm_config(self.vllm_config, Attention).items()
        own = {
            name: layer for name, layer in layers if name.startswith("base.") == (tower == "base")
        }
        return Lane(tower, own, self.max_num_tokens, self.device)

    @override
    def initialize_kv_cache(self, kv_cache_config: Any, block_tables: BlockTables) -> None:
        super().initialize_kv_cache(kv_cache_config, block_tables)
        self.readings.block_size = block_tables.block_sizes[0]
        for lane in self.lanes.values():
            (table,) = block_tables.input_block_tables  # With lanes, all layers keep all blocks.
            lane.bind(table, self.readings.block_size)

    @override
    def custom_sampler(self, sampler: Sampler) -> tuple[PairSampler, Verifier | None]:
        self.sampler = PairSampler(sampler, self.slots, self.spans, self.vocabulary)
        drafts = self.vllm_config.speculative_config
        return self.sampler, drafts and Verifier(self.sampler, drafts, self.device)

    @override
    def add_request(self, req_index: int, new_req_data: NewRequestData) -> None:
        super().add_request(req_index, new_req_data)
        params, token_ids = new_req_data.sampling_params, new_req_data.prefill_token_ids
        plan = Plan.admitted(params) or Plan.resolve({}, params, self.towers)
        self.slots.add_request(req_index, plan)
        self.readings.add_request(new_req_data, plan)
        if self.spans:
            self.spans.add_request(req_index, token_ids)

    @override
    def remove_request(self, req_id: str) -> None:
        super().remove_request(req_id)
        self.readings.remove_request(req_id)

    @override
    def apply_staged_writes(self) -> None:
        super().apply_staged_writes()
        self.slots.apply_staged_writes()
        if self.spans:
            self.spans.apply_staged_writes()

    @override
    def prepare_attn(
        self,
        input_batch: InputBatch,
        cudagraph_mode: CUDAGraphMode,
        block_tables: tuple[Tensor, ...],
        slot_mappings: Tensor,
        attn_groups: list[list[AttentionGroup]],
        *args: Any,
        **kwargs: Any,
    ) -> dict[str, Any]:
        prepare = super().prepare_attn
        if not self.lanes:
            shared = block_tables, slot_mappings, attn_groups
            return prepare(input_batch, cudagraph_mode, *shared, *args, **kwargs)
        metadata: dict[str, Any] = {}
        for tower, lane in self.lanes.items():
            waits = self.readings.waits(tower, input_batch)
            batch, table, slots = lane.view(input_batch, block_tables[0], slot_mappings[0], waits)
            groups = [g for g in attn_groups[0] if g.layer_names[0] in lane.layer_names]
            metadata |= prepare(batch, cudagraph_mode, [table], [slots], [groups], *args, **kwargs)
        return metadata

    @override
    def prepare_inputs(self, input_batch: InputBatch, req_states: RequestState) -> dict[str, Any]:
        self.batch, rows = input_batch, input_batch.idx_mapping_np
        self.readings.write(input_batch, self.slots.plain_context[rows])
        # Safe because the cache salt keeps the KV blocks left unwritten from other requests.
        readers = {"instruct": ~self.slots.base_only.np[rows], "base": self.slots.reads_base[rows]}
        self.idle_tower = next((t for t in self.towers_that_may_idle if not readers[t].any()), None)
        own = self._tower_inputs(input_batch.num_tokens_after_padding)
        return super().prepare_inputs(input_batch, req_states) | own

    @override
    def prepare_dummy_inputs(self, num_reqs: int, num_tokens: int) -> dict[str, Any]:
        return super().prepare_dummy_inputs(num_reqs, num_tokens) | self._tower_inputs(num_tokens)

    def _tower_inputs(self, num_tokens: int) -> dict[str, Any]:
        lanes = {tower: lane.inputs(num_tokens) for tower, lane in self.lanes.items()}
        return self.readings.inputs(num_tokens) | {"lanes": lanes, "idle_tower": self.idle_tower}

    @override
    def compute_sample_logits(self, hidden_states: Tensor) -> Tensor:
        """The logits for vLLM to mask in place. The base's go to the sampler beforehand."""
        rows, num_shared = self.batch.idx_mapping_np, self.vocabulary.num_shared
        logits, base = self.model.compute_logits(hidden_states), None
        if self.slots.reads_base[rows].any():
            base = self.model.compute_base_logits(hidden_states)
            if self.slots.base_only.np[rows].any():
                alone = self.slots.base_only.gpu[self.batch.expanded_idx_mapping, None]
                shared = logits[:, :num_shared]
                torch.where(alone, base[:, :num_shared], shared, out=shared)
                logits[:, num_shared:].masked_fill_(alone, -torch.inf)
        logits[:, self.vocabulary.size :] = -torch.inf
        self.sampler.begin_step(logits, base, self.batch)
        return logits

    @override
    def dummy_sampler_run(self, sampler: PairSampler, hidden_states: Tensor) -> bool:
        """Sample a full batch at its most costly, so that vLLM sets that much memory aside."""
        params = SamplingParams.for_sampler_warmup()
        costly = {"gamma": 1 - self.towers.pair.has_base, "typical_p": 0.9, "xtc_probability": 1}
        plan = Plan.resolve({}, params, self.towers).model_copy(update=costly)
        for slot in self.batch.idx_mapping_np:
            self.slots.add_request(slot, plan)
            sampler.add_request(slot, params)
        self.slots.apply_staged_writes()
        sampler.apply_staged_writes()
        for rows in slice(0, len(hidden_states)), slice(0, 1):  # torch compiles for one row apart
            self.batch = part(self.batch, rows)
            sampler(self.compute_sample_logits(hidden_states[rows]), self.batch)
        return True
