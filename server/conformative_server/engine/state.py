"""The pair's hooks into vLLM's model runner: what the base reads, and the logits to sample."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm import SamplingParams
from vllm.config import VllmConfig
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.core.sched.output import NewRequestData
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_states.default import DefaultModelState
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.states import RequestState

from conformative_server.engine.base_prompt import BasePrompts
from conformative_server.engine.plan import Plan
from conformative_server.engine.sampler import PairSampler
from conformative_server.engine.slots import Slots
from conformative_server.engine.spans import Spans
from conformative_server.engine.spreader import Spreader
from conformative_server.engine.towers import Towers
from conformative_server.lexicon import Lexicon
from conformative_server.mixing import base_shift


class PairState(DefaultModelState):
    model: Any
    sampler: PairSampler  # on the last pipeline stage only
    spreader: Spreader | None = None  # likewise
    batch: InputBatch  # the step in progress

    def __init__(
        self, vllm_config: VllmConfig, model: Any, encoder_cache: Any, device: torch.device
    ) -> None:
        super().__init__(vllm_config, model, encoder_cache, device)
        self.towers = towers = Towers.of(self.model_config)
        self.vocabulary = vocabulary = towers.vocabulary
        self.slots = Slots(self.max_num_reqs)
        self.spans = Spans(vocabulary, self.max_num_reqs, device) if vocabulary.opener_ids else None
        self.base_prompts = BasePrompts(self.max_num_reqs)
        # A pipeline stage sends both towers' activations on, so it runs both.
        self.may_idle = vllm_config.parallel_config.pipeline_parallel_size == 1

        # What the base reads in place of each id: row 0 for "same", row 1 for "plain".
        self.readings = torch.arange(
            max(self.model_config.get_vocab_size(), vocabulary.size), dtype=torch.int32
        ).repeat(2, 1)
        self.readings[:, vocabulary.num_shared :] = vocabulary.line_break_id
        self.readings[1, list(vocabulary.marker_ids)] = vocabulary.line_break_id
        self.readings = self.readings.to(device)
        # CUDA graphs read their inputs from a fixed address.
        self.base_input_ids = torch.zeros(self.max_num_tokens, dtype=torch.int32, device=device)

    def custom_sampler(self, sampler: Sampler) -> tuple[PairSampler, None]:
        self.spreader = Spreader(sampler.req_states, self.vocabulary, self._read_lexicon)
        self.sampler = PairSampler(sampler, self.slots, self.spans, self.spreader, self.vocabulary)
        return self.sampler, None

    def _read_lexicon(self) -> Lexicon:
        origin = torch.zeros(self.model.widths[1], dtype=self.model.dtype, device=self.device)
        head, width = self.model.base.compute_logits, self.model_config.get_vocab_size()
        return Lexicon(self.towers.tokenizer, self.vocabulary, head, origin, width)

    def add_request(self, req_index: int, new_req_data: NewRequestData) -> None:
        super().add_request(req_index, new_req_data)
        params, token_ids = new_req_data.sampling_params, new_req_data.prefill_token_ids
        assert params is not None
        plan = Plan.of(params, self.towers.pair)
        self.slots.add_request(req_index, params, plan)
        self.base_prompts.add_request(req_index, params)
        if self.spans:
            self.spans.add_request(req_index, token_ids)
        if self.spreader:
            prompt = token_ids[: new_req_data.prompt_len]
            self.spreader.add_request(req_index, new_req_data.req_id, plan, prompt)

    def apply_staged_writes(self) -> None:
        super().apply_staged_writes()
        self.slots.apply_staged_writes()
        if self.spans:
            self.spans.apply_staged_writes()

    def prepare_inputs(self, input_batch: InputBatch, req_states: RequestState) -> dict[str, Any]:
        self.batch = batch = input_batch
        rows, num_tokens = batch.idx_mapping_np, batch.num_tokens
        plain = np.repeat(self.slots.plain_context[rows], batch.num_scheduled_tokens)
        plain_tokens = async_tensor_h2d(plain.astype(np.int32), device=self.device)
        self.base_input_ids[:num_tokens] = self.readings[plain_tokens, batch.input_ids[:num_tokens]]
        self.base_prompts.overwrite(self.base_input_ids, batch)
        own_positions = {
            tower: batch.positions.sub(
                torch.from_numpy(padding.repeat(batch.num_scheduled_tokens))
            ).clamp_(min=0)
            for tower, padding in self.base_prompts.padding(rows).items()
        }

        # Safe because `Plan.cache_key` keeps the KV blocks left unwritten from other requests.
        idle_tower = None
        if self.may_idle and not self.slots.reads_base[rows].any():
            idle_tower = "base"
        elif self.may_idle and self.slots.base_only.np[rows].all():
            idle_tower = "instruct"
        return super().prepare_inputs(batch, req_states) | {
            "base_input_ids": self.base_input_ids[: batch.num_tokens_after_padding],
            "own_positions": own_positions,
            "idle_tower": idle_tower,
        }

    def prepare_attn(self, input_batch: InputBatch, *args: Any, **kwargs: Any) -> dict[str, Any]:
        layers = super().prepare_attn(input_batch, *args, **kwargs)
        for tower, padding in self.base_prompts.padding(input_batch.idx_mapping_np).items():
            for name, metadata in layers.items():
                if name.startswith("base.") == (tower == "base"):
                    layers[name] = metadata.skipping(padding)
        return layers

    def prepare_dummy_inputs(self, num_reqs: int, num_tokens: int) -> dict[str, Any]:
        inputs = super().prepare_dummy_inputs(num_reqs, num_tokens)
        return inputs | {"base_input_ids": self.base_input_ids[:num_tokens]}

    def compute_sample_logits(self, hidden_states: Tensor) -> Tensor:
        """The logits for vLLM to mask in place. The base's say goes to the sampler beforehand."""
        rows, num_shared = self.batch.idx_mapping_np, self.vocabulary.num_shared
        logits = self.model.compute_logits(hidden_states)
        if self.slots.reads_base[rows].any():
            base = self.model.compute_base_logits(hidden_states)
            if self.slots.weight.np[rows].any():
                self.sampler.shift = base_shift(logits, base, num_shared)
            if self.slots.base_only.np[rows].any():
                alone = self.slots.base_only.gpu[self.batch.idx_mapping, None]
                shared = logits[:, :num_shared]
                torch.where(alone, base[:, :num_shared], shared, out=shared)
                logits[:, num_shared:].masked_fill_(alone, -torch.inf)
        logits[:, self.vocabulary.size :] = -torch.inf
        return logits

    def dummy_sampler_run(self, sampler: PairSampler, hidden_states: Tensor) -> bool:
        """Sample a full batch at its most costly, so that vLLM sets that much memory aside."""
        params = SamplingParams.for_sampler_warmup()
        pair = self.towers.pair
        params.extra_args = {"gamma": pair.min_gamma, "typical_p": 0.9}
        params.extra_args |= {"spread": float(pair.allows_spread), "group": "profile"}
        plan = Plan.of(params, pair)
        for slot in self.batch.idx_mapping_np:
            self.slots.add_request(slot, params, plan)
            sampler.spreader.add_request(slot, f"profile {slot}", plan, prompt=[])
            sampler.add_request(slot, params)
        self.slots.apply_staged_writes()
        sampler.apply_staged_writes()
        sampler(self.compute_sample_logits(hidden_states), self.batch)
        return True
