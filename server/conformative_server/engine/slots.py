"""Each running request's plan, as arrays indexed by its slot in vLLM's model runner."""

import numpy as np
import torch
from vllm.v1.worker.gpu.buffer_utils import UvaBackedTensor

from conformative.options import XTC_THRESHOLD
from conformative_server.engine.plan import Plan

# Less would keep the one best token too, unless float32 rounded it to 0 and so kept none.
MIN_MASS = 1e-9


class Slots:
    """`.np` of each column is for decisions on the host, `.gpu` for work on the device."""

    def __init__(self, max_num_reqs: int, has_base: bool) -> None:
        self._columns: list[UvaBackedTensor] = []

        def column(dtype: torch.dtype) -> UvaBackedTensor:
            self._columns.append(UvaBackedTensor(max_num_reqs, dtype))
            return self._columns[-1]

        self.weight = column(torch.float32)
        self.min_p = column(torch.float32)
        self.typical_p = column(torch.float32)
        self.xtc_threshold = column(torch.float32)
        self.xtc_probability = column(torch.float32)
        self.keep_control = column(torch.bool)
        self.mix_first = column(torch.bool)
        self.mix_reasoning = column(torch.bool)
        self.base_only = column(torch.bool)
        self.plain_context = np.zeros(max_num_reqs, dtype=bool)
        # vLLM's dummy runs use slots that no request has filled, and must run both towers.
        self.reads_base = np.full(max_num_reqs, has_base)

    def add_request(self, slot: int, plan: Plan) -> None:
        self.weight.np[slot] = plan.weight
        self.min_p.np[slot] = plan.min_p
        self.typical_p.np[slot] = max(plan.typical_p, MIN_MASS) if plan.temperature else 1
        threshold = XTC_THRESHOLD if plan.xtc_threshold is None else plan.xtc_threshold
        self.xtc_threshold.np[slot] = max(threshold, MIN_MASS)
        self.xtc_probability.np[slot] = plan.xtc_probability if plan.temperature else 0
        self.keep_control.np[slot] = plan.control_tokens == "keep"
        self.mix_first.np[slot] = plan.mix_before_truncation
        self.mix_reasoning.np[slot] = plan.mix_reasoning
        self.base_only.np[slot] = plan.base_only
        self.plain_context[slot] = plan.base_context == "plain"
        self.reads_base[slot] = plan.reads_base

    def apply_staged_writes(self) -> None:
        for column in self._columns:
            column.copy_to_uva()
