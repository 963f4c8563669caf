"""What vLLM's scheduler must know of a pair: which blocks may be shared, and who has failed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, override

import numpy as np
from msgspec.structs import replace
from vllm.config import SchedulerConfig
from vllm.outputs import RequestError
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.metrics.stats import PrefillStats
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request

from conformative_server import hooks
from conformative_server.engine.lanes import Wait
from conformative_server.engine.orphans import end_with_parent
from conformative_server.engine.plan import Plan, Prompts

# The sampler reports these in place of a row's count of NaNs, which reaches us with no extra wait.
NO_TOKEN, NOT_FINITE = -1, -2
ERRORS = {
    NO_TOKEN: RequestError(
        "validation_error",
        "No token may come next: the request's constraints contradict one another. Check "
        "allowed_token_ids, bad_words, min_tokens and the response format.",
    ),
    NOT_FINITE: RequestError(
        "not_finite",
        "A model's scores for this request are NaN or infinite. A model can overflow in float16; "
        "if that is the server's --dtype, use bfloat16.",
    ),
}


def convert_request(
    convert: Callable[..., Request], request: EngineCoreRequest, hasher: Any, *args: Any
) -> Request:
    """The scheduler counts one sequence, as long as the longer of the two prompts."""
    if not (prompts := _prompts(request)):
        return convert(request, hasher, *args)
    ids = np.array(request.prompt_token_ids, np.int64)
    # Repeating a token of the prompt leaves the repetition penalty as it is.
    padding = max(prompts.lengths.values()) - len(ids)
    ids = np.pad(ids, (padding, 0), mode="edge")
    if prompts.hidden and hasher:
        marked = ids.copy()
        marked[prompts.hidden] = ~ids[prompts.hidden]
        hasher = _hashing_as(convert(replace(request, prompt_token_ids=marked.tolist()), hasher))
    padded = convert(replace(request, prompt_token_ids=ids.tolist()), hasher)
    if padding:
        padded.prefill_stats = _UnpaddedStats(padding=padding)
    return padded


def scheduler_class(choose: Callable[[SchedulerConfig], type], config: SchedulerConfig) -> type:
    return hooks.subclass(choose(config), PairScheduler)


class PairScheduler(Scheduler):
    """It acts only on marks that a pair's admission or sampler has left."""

    @override
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        end_with_parent()

    @override
    def add_request(self, request: Request) -> None:
        if (prompts := _prompts(request)) and prompts.base_ids:
            shorter, longer = sorted(prompts.lengths.values())
            wait = Wait.of(shorter, longer, self.block_size)
            # A block without a hash is never shared.
            num_tokens = wait.num_timely_blocks(self.block_size) * self.block_size
            del request.block_hashes[num_tokens // self.hash_block_size :]
            request._block_hasher = None
        super().add_request(request)

    @override
    def update_from_output(self, scheduled: Any, output: ModelRunnerOutput) -> Any:
        for row, (request_id, code) in enumerate((output.num_nans_in_logits or {}).items()):
            if code in ERRORS and output.sampled_token_ids[row]:  # not in mid-prompt
                output.sampled_token_ids[row] = []
                self.grammar_compile_error_reqs[request_id] = ERRORS[code]
        return super().update_from_output(scheduled, output)


def _prompts(request: Request | EngineCoreRequest) -> Prompts | None:
    plan = Plan.admitted(request.sampling_params)
    return plan.prompts if plan else None


def _hashing_as(twin: Request) -> Callable[[Request], list[Any]]:
    """A marker may end in the next block, so a block's ids do not tell what the base read."""

    def new_hashes(request: Request) -> list[Any]:
        twin.append_output_token_ids(list(request.all_token_ids[twin.num_tokens :]))
        return twin.block_hashes[len(request.block_hashes) :]

    return new_hashes


@dataclass
class _UnpaddedStats(PrefillStats):
    padding: int = 0

    def finalize(self, num_cached_tokens: int) -> None:
        hits = max(0, self.num_cached_tokens - self.padding)
        self.set(self.num_prompt_tokens - self.padding, hits, 0)
        super().finalize(max(0, num_cached_tokens - self.padding))
