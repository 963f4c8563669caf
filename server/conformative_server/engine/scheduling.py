"""What vLLM's scheduler must know of a pair: which blocks may be shared, and who has failed.

Each wrapper acts only on marks that a pair's admission or sampler has left.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any

import numpy as np
from msgspec.structs import replace
from vllm.outputs import RequestError
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.metrics.stats import PrefillStats
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request

from conformative_server.engine.base_prompt import BasePrompt
from conformative_server.engine.lanes import Wait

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


def install() -> None:
    """Guarded by TestBasePrompt, test_markers.py and test_dead_rows.py."""
    convert, add, update = (
        Request.from_engine_core_request,
        Scheduler.add_request,
        Scheduler.update_from_output,
    )

    @wraps(convert)
    def convert_for_both(request: EngineCoreRequest, hasher: Any, *args: Any) -> Request:
        if not (prompt := BasePrompt.of(request.sampling_params)):
            return convert(request, hasher, *args)
        ids = np.array(request.prompt_token_ids, np.int64)
        # Repeating a token of the prompt leaves the repetition penalty as it is.
        padding = max(prompt.lengths.values()) - len(ids)
        ids = np.pad(ids, (padding, 0), mode="edge")
        if prompt.hidden and hasher:
            marked = ids.copy()
            marked[prompt.hidden] = ~ids[prompt.hidden]
            hasher = _hashing_as(
                convert(replace(request, prompt_token_ids=marked.tolist()), hasher)
            )
        padded = convert(replace(request, prompt_token_ids=ids.tolist()), hasher)
        if padding:
            padded.prefill_stats = _UnpaddedStats(padding=padding)
        return padded

    @wraps(add)
    def add_with_timely_blocks(self: Scheduler, request: Request) -> None:
        if (prompt := BasePrompt.of(request.sampling_params)) and prompt.token_ids:
            shorter, longer = sorted(prompt.lengths.values())
            wait = Wait.of(shorter, longer, self.block_size)
            # A block without a hash is never shared.
            num_tokens = wait.num_timely_blocks(self.block_size) * self.block_size
            del request.block_hashes[num_tokens // self.hash_block_size :]
            request._block_hasher = None
        add(self, request)

    @wraps(update)
    def update_or_fail(self: Scheduler, scheduled: Any, output: ModelRunnerOutput) -> Any:
        for row, (request_id, code) in enumerate((output.num_nans_in_logits or {}).items()):
            if code in ERRORS and output.sampled_token_ids[row]:  # not in mid-prompt
                output.sampled_token_ids[row] = []
                self.grammar_compile_error_reqs[request_id] = ERRORS[code]
        return update(self, scheduled, output)

    Request.from_engine_core_request = staticmethod(convert_for_both)
    Scheduler.add_request = add_with_timely_blocks
    Scheduler.update_from_output = update_or_fail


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
