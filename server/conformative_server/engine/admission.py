"""Fits each request to its plan before it reaches the engine, from HTTP or from Python."""

import json
from collections.abc import Callable
from hashlib import sha256
from typing import Any

from vllm import SamplingParams
from vllm.config import VllmConfig
from vllm.exceptions import VLLMValidationError
from vllm.v1.engine import EngineCoreRequest

from conformative.options import OptionError, Options
from conformative_server.engine.lanes import obstacle
from conformative_server.engine.plan import KEY, Plan, Prompts
from conformative_server.engine.towers import Towers
from conformative_server.pair.config import is_pair
from conformative_server.pair.markers import marker_positions

# Scores are float32. vLLM bounds every other number that scales them.
MAX_PENALTY = 1e12


def process_inputs(process: Callable[..., Any], processor: Any, *args: Any, **kwargs: Any) -> Any:
    request = process(processor, *args, **kwargs)
    if is_pair(processor.model_config):
        try:
            _admit(request, processor.vllm_config)
        except OptionError as error:
            raise VLLMValidationError(str(error), parameter=error.field) from None
    return request


def _admit(request: EngineCoreRequest, config: VllmConfig) -> None:
    params, towers = request.params, Towers.of(config.model_config)
    plan = Plan.of(params, towers)
    _check(params, plan)
    params.top_p = plan.top_p
    if plan.base_only:
        base_stops = {"eos_token_id": towers.vocabulary.base_stop_ids}
        params.update_from_generation_config(base_stops, params.eos_token_id)
    # vLLM rebuilds this set when a request crosses processes, which an in-process one never does.
    params._stop_token_ids_set = frozenset(params.stop_token_ids or ())

    # Block hashes ignore `extra_args`, but blocks may be shared only by requests that ran the same
    # towers on the same input.
    read: list[Any] = [request.cache_salt, plan.mode, plan.reads_base and plan.base_context]
    prompts, ids = None, request.prompt_token_ids
    if plan.base_prompt and plan.reads_base:
        if feature := obstacle(config):
            raise OptionError("base_prompt", f"does not work with {feature}")
        limit = config.model_config.max_model_len
        prompts = _own_prompts(plan.base_prompt, len(ids), params, towers, limit)
        read += [plan.base_prompt, list(map(int, ids))]
    elif plan.base_context == "plain" and plan.reads_base and not request.resumable:
        prompts = _less_text_markers(ids, towers)
    request.cache_salt = sha256(json.dumps(read).encode()).hexdigest()  # vLLM limits its length.

    others = {k: v for k, v in (params.extra_args or {}).items() if k not in Options.model_fields}
    params.extra_args = others | {KEY: plan.model_dump() | {"prompts": prompts}}


def _check(params: SamplingParams, plan: Plan) -> None:
    if not 1 / MAX_PENALTY <= params.repetition_penalty <= MAX_PENALTY:
        raise OptionError(
            "repetition_penalty", f"must be from {1 / MAX_PENALTY} to {MAX_PENALTY:g}"
        )
    if not -(2**63) <= (params.seed or 0) <= 2**63 - params.n:
        raise OptionError("seed", "the samples' seeds count on from it, and must fit in 64 bits")
    if plan.spread:  # Its candidates arrive here with none.
        raise OptionError("spread", "needs a server, or `generate` or `chat` of `offline.load`")
    if params.prompt_logprobs is not None or params.prompt_logprob_token_ids is not None:
        if plan.base_only:
            raise OptionError("prompt_logprobs", "only the instruct model scores prompts")
        if plan.base_prompt and plan.reads_base:
            raise OptionError("base_prompt", "cannot be combined with prompt logprobs")


def _own_prompts(
    text: str, length: int, params: SamplingParams, towers: Towers, limit: int
) -> Prompts:
    """The base reads `text`, and the instruct a prompt of `length` tokens."""
    ids = towers.encode_for_base(text, max_length=limit)
    if length + params.max_tokens == limit:  # The request takes whatever room there is.
        params.max_tokens = max(1, limit - max(length, len(ids)))
    if not 0 < len(ids) <= limit - params.max_tokens:
        raise OptionError(
            "base_prompt", f"it and the reply must fit the context limit of {limit} tokens"
        )
    return Prompts(length, ids, hidden=[])


def _less_text_markers(token_ids: list[int], towers: Towers) -> Prompts | None:
    if markers := towers.vocabulary.text_markers:
        pieces = [piece or "" for piece in towers.tokenizer.convert_ids_to_tokens(token_ids)]
        if hidden := marker_positions(pieces, markers):
            return Prompts(len(pieces), [], hidden)
    return None
