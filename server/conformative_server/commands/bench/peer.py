"""Conformative decoding as a careful Transformers user would write it.

One batch with no padding, KV caches that last across turns, a shared prefix read once, and only
the last position's logits. As a program, it answers each line of JSON with another.
"""

import json
import math
import sys
import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache, TopPLogitsWarper

from conformative_server.commands.bench.workload import PACE_STEPS, TOP_P, Job, Reply, shared_length
from conformative_server.decoding.mixing import base_shift, mix_
from conformative_server.pair.vocabulary import read_vocabulary


class TransformersPair:
    def __init__(
        self,
        instruct: str,
        base: str,
        dtype: str,
        device: str,
        *,
        load: Callable[..., Any] = AutoModelForCausalLM.from_pretrained,
    ) -> None:
        self.device = device
        self.models = [load(name, dtype=dtype).to(device) for name in (instruct, base)]
        stop_ids, base_stop_ids = (
            torch.tensor(model.generation_config.eos_token_id or []).flatten().tolist()
            for model in self.models
        )
        self.vocabulary = vocabulary = read_vocabulary(
            AutoTokenizer.from_pretrained(instruct),
            AutoTokenizer.from_pretrained(base),
            base_width=self.models[1].config.vocab_size,
            stop_ids=stop_ids,
            base_stop_ids=base_stop_ids,
        )
        self.control_ids = torch.tensor(vocabulary.control_ids, device=device)
        self.base_reads = torch.arange(vocabulary.size, device=device)
        self.base_reads[list(vocabulary.marker_ids)] = vocabulary.line_break_id
        self.truncate = TopPLogitsWarper(TOP_P)

    @torch.inference_mode()
    def run(self, job: Job, limit_s: float = math.inf) -> list[Reply]:
        """After `limit_s` it stops, as soon as it has made enough tokens to show its pace."""
        sent_s = time.perf_counter()
        deadline_s = sent_s + limit_s
        num_reqs = len(job.prompts)
        caches = [DynamicCache(config=model.config) for model in self.models]
        unread = torch.tensor(job.prompts, device=self.device)
        if num_reqs > 1 and (shared := shared_length(job.prompts)):
            self._read(unread[:1, :shared], caches)
            for cache in caches:
                cache.batch_repeat_interleave(num_reqs)
            unread = unread[:, shared:]

        replies = []
        for follow_up in [*job.follow_ups, []]:
            steps, arrivals_s = [], []
            for _ in range(job.new_tokens):
                instruct, base = self._read(unread, caches)
                unread = self._probabilities(instruct, base, job.gamma).multinomial(1)
                steps.append(unread.flatten().tolist())
                arrivals_s.append(time.perf_counter() - sent_s)
                if len(steps) > PACE_STEPS and time.perf_counter() > deadline_s:
                    break
            replies += [Reply(list(ids), arrivals_s) for ids in zip(*steps, strict=True)]
            if len(steps) < job.new_tokens:
                break
            sent_s = time.perf_counter()
            unread = torch.cat([unread, unread.new_tensor([follow_up] * num_reqs)], dim=1)
        return replies

    def _read(self, token_ids: Tensor, caches: list[DynamicCache]) -> list[Tensor]:
        """Each model's logits after `token_ids` ([num_reqs, num_tokens]), which join its cache."""
        inputs = token_ids, self.base_reads[token_ids]
        return [
            model(ids, past_key_values=cache, use_cache=True, logits_to_keep=1).logits[:, -1]
            for model, ids, cache in zip(self.models, inputs, caches, strict=True)
        ]

    def _probabilities(self, instruct: Tensor, base: Tensor, gamma: float) -> Tensor:
        instruct = instruct[:, : self.vocabulary.size].float()
        shift = base_shift(instruct, base, self.vocabulary.num_shared)
        scores = self.truncate(None, instruct)
        keep = scores.new_ones(len(scores), len(self.control_ids), dtype=torch.bool)
        mix_(scores, shift, scores.new_full([len(scores)], 1 - gamma), self.control_ids, keep)
        return scores.softmax(-1)


if __name__ == "__main__":
    answers, sys.stdout = sys.stdout, sys.stderr
    *settings, limit_s = sys.argv[1:]
    pair = TransformersPair(*settings)
    print("ready", file=answers, flush=True)
    for line in sys.stdin:
        replies = pair.run(Job(**json.loads(line)), float(limit_s))
        print(json.dumps([asdict(reply) for reply in replies]), file=answers, flush=True)
