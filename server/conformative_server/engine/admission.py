"""Checks and completes each request before it reaches the engine, from HTTP or from Python."""

import json
from functools import wraps
from hashlib import sha256
from typing import Any

from vllm import SamplingParams
from vllm.config import VllmConfig
from vllm.exceptions import VLLMValidationError
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.input_processor import InputProcessor

from conformative.options import OptionError, Options
from conformative_server.engine import base_prompt
from conformative_server.engine.plan import Plan
from conformative_server.engine.towers import Towers
from conformative_server.pair.config import ARCHITECTURE

# Scores are float32. vLLM bounds every other number that scales them.
MAX_PENALTY = 1e12


def install() -> None:
    """Wrap the one method that every request passes. No hook of vLLM's reaches `cache_salt`.

    Guarded by test_requests_that_read_differently_share_no_blocks.
    """
    process_inputs = InputProcessor.process_inputs

    @wraps(process_inputs)
    def process_and_admit(self: InputProcessor, *args: Any, **kwargs: Any) -> EngineCoreRequest:
        request = process_inputs(self, *args, **kwargs)
        if request.sampling_params and base_prompt.KEY in (
            request.sampling_params.extra_args or {}
        ):
            raise VLLMValidationError(f"{base_prompt.KEY} is not an option.")
        if ARCHITECTURE in self.model_config.architectures:
            try:
                admit(request, self.vllm_config)
            except OptionError as error:
                raise VLLMValidationError(str(error), parameter=error.field) from None
        return request

    InputProcessor.process_inputs = process_and_admit


def admit(request: EngineCoreRequest, config: VllmConfig) -> None:
    params, towers = request.sampling_params, Towers.of(config.model_config)
    assert params is not None
    plan = Plan.of(params, towers.pair)
    if not 1 / MAX_PENALTY <= params.repetition_penalty <= MAX_PENALTY:
        raise OptionError(
            "repetition_penalty", f"must be from {1 / MAX_PENALTY} to {MAX_PENALTY:g}"
        )
    if not -(2**63) <= (params.seed or 0) <= 2**63 - params.n:
        raise OptionError("seed", "the samples' seeds count on from it, and must fit in 64 bits")
    params.top_p = effective_top_p(params, plan.options, towers)
    scores_prompt = (
        params.prompt_logprobs is not None or params.prompt_logprob_token_ids is not None
    )
    if plan.options.base_only:
        if scores_prompt:
            raise OptionError("prompt_logprobs", "only the instruct model scores prompts")
        base_stops = {"eos_token_id": towers.vocabulary.base_stop_ids}
        params.update_from_generation_config(base_stops, params.eos_token_id)
    # vLLM rebuilds this set when a request crosses processes, which an in-process one never does.
    params._stop_token_ids_set = frozenset(params.stop_token_ids or ())
    if plan.options.spread:  # Its candidates arrive here with none.
        raise OptionError("spread", "needs a server, or `generate` or `chat` of `offline.load`")
    if plan.options.avoid:  # The engine has no use for these, and would get a copy for each sample.
        params.extra_args = (params.extra_args or {}) | {"avoid": []}
    own_prompts = None
    if plan.options.base_prompt and plan.reads_base:
        if scores_prompt:
            raise OptionError("base_prompt", "cannot be combined with prompt logprobs")
        base_prompt.admit(
            request, plan.options.base_prompt, towers, config.model_config.max_model_len
        )
        own_prompts = plan.options.base_prompt, list(map(int, request.prompt_token_ids))
    elif plan.options.base_context == "plain" and plan.reads_base and not request.resumable:
        base_prompt.hide_text_markers(request, towers)
    # Block hashes ignore `extra_args`.
    request.cache_salt = _digest(plan.cache_key, own_prompts, request.cache_salt)


def effective_top_p(params: SamplingParams, options: Options, towers: Towers) -> float:
    """Many clients send 1 to mean "not set", so a request that truncates nothing gets ours."""
    cuts = params.top_p < 1, 0 < params.top_k < towers.vocabulary.size, params.min_p > 0
    truncates = any(cuts) or options.typical_p < 1 or params.temperature == 0
    return towers.pair.top_p if options.truncate and not truncates else params.top_p


def _digest(*parts: Any) -> str:
    """Fit for a cache salt, whose length and characters vLLM limits."""
    return sha256(json.dumps(parts).encode()).hexdigest()
