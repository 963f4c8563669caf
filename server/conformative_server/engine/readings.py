"""The token ids that each tower reads in a step."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.core.sched.output import NewRequestData
from vllm.v1.worker.gpu.input_batch import InputBatch

from conformative_server.decoding.roles import Vocabulary
from conformative_server.engine.lanes import Wait
from conformative_server.engine.plan import Plan


class Prefill(NamedTuple):
    token_ids: np.ndarray  # a tower's own prompt, and after a preemption the reply so far
    wait: Wait


class Readings:
    block_size: int  # known once there is a KV cache

    def __init__(
        self, vocabulary: Vocabulary, width: int, max_num_tokens: int, device: torch.device
    ) -> None:
        self._line_break_id = vocabulary.line_break_id
        # What the base reads in place of each id: row 0 for "same", row 1 for "plain".
        self._for_base_np = np.tile(np.arange(max(width, vocabulary.size), dtype=np.int32), (2, 1))
        self._for_base_np[:, vocabulary.num_shared :] = self._line_break_id
        self._for_base_np[1, list(vocabulary.marker_ids)] = self._line_break_id
        self._for_base = torch.from_numpy(self._for_base_np).to(device)
        # By request id, for the few requests whose plan has `prompts`.
        self._prefills: dict[str, dict[str, Prefill]] = {"instruct": {}, "base": {}}
        # CUDA graphs read their inputs from a fixed address.
        self._ids = {tower: self._for_base.new_zeros(max_num_tokens) for tower in self._prefills}

    def add_request(self, request: NewRequestData, plan: Plan) -> None:
        if not (prompts := plan.prompts):
            return
        ids, longer = np.array(request.prefill_token_ids, np.int32), request.prompt_len
        base = self._for_base_np[int(plan.base_context == "plain"), ids]
        base[prompts.hidden] = self._line_break_id
        if prompts.base_ids:
            base = np.concatenate([prompts.base_ids, base[longer:]], dtype=np.int32)
        own = {"instruct": ids[longer - prompts.instruct_length :], "base": base}
        for tower, length in prompts.lengths.items():
            wait = Wait.of(length, longer, self.block_size)
            self._prefills[tower][request.req_id] = Prefill(own[tower], wait)

    def remove_request(self, request_id: str) -> None:
        for prefills in self._prefills.values():
            prefills.pop(request_id, None)

    def waits(self, tower: str, batch: InputBatch) -> Wait:
        own = self._prefills[tower]
        return Wait(*np.array([own[i].wait if i in own else Wait() for i in batch.req_ids]).T)

    def write(self, batch: InputBatch, plain: np.ndarray) -> None:  # [num_reqs] bool
        """Put this step's ids where `inputs` points."""
        ids, counts = batch.input_ids[: batch.num_tokens], batch.num_scheduled_tokens
        contexts = async_tensor_h2d(plain.repeat(counts).astype(np.int32), device=ids.device)
        self._ids["instruct"][: len(ids)] = ids
        self._ids["base"][: len(ids)] = self._for_base[contexts, ids]
        for row in np.flatnonzero(batch.is_prefilling_np):
            for tower, prefills in self._prefills.items():
                if prefill := prefills.get(batch.req_ids[row]):
                    start = prefill.wait.num_read(batch.num_computed_tokens_np[row])
                    part = prefill.token_ids[start:][: counts[row]]
                    place = self._ids[tower][batch.query_start_loc_np[row] :][: len(part)]
                    async_tensor_h2d(part, out=place)

    def inputs(self, num_tokens: int) -> dict[str, Tensor]:
        instruct, base = (ids[:num_tokens] for ids in self._ids.values())
        return {"input_ids": instruct, "base_input_ids": base}
