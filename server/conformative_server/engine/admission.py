"""Checks and completes each request before it reaches the engine, from HTTP or from Python."""

from functools import wraps
from typing import Any

from vllm import SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.input_processor import InputProcessor

from conformative_server.engine import base_prompt
from conformative_server.engine.plan import Plan
from conformative_server.engine.towers import Towers
from conformative_server.options import OptionError, Options
from conformative_server.pair import ARCHITECTURE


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
                admit(request, Towers.of(self.model_config), self.model_config.max_model_len)
            except OptionError as error:
                raise VLLMValidationError(str(error), parameter=error.field) from None
        return request

    InputProcessor.process_inputs = process_and_admit


def admit(request: EngineCoreRequest, towers: Towers, max_model_len: int) -> None:
    params = request.sampling_params
    assert params is not None
    plan = Plan.of(params, towers.pair)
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
    # Block hashes ignore `extra_args`.
    request.cache_salt = f"{plan.cache_key}/{request.cache_salt or ''}"
    if plan.options.base_prompt and plan.reads_base:
        if scores_prompt:
            raise OptionError("base_prompt", "cannot be combined with prompt logprobs")
        base_prompt.admit(request, plan.options.base_prompt, towers, max_model_len)


def effective_top_p(params: SamplingParams, options: Options, towers: Towers) -> float:
    """Many clients send 1 to mean "not set", so a request that truncates nothing gets ours."""
    cuts = params.top_p < 1, 0 < params.top_k < towers.vocabulary.size, params.min_p > 0
    truncates = any(cuts) or options.typical_p < 1 or params.temperature == 0
    return towers.pair.top_p if options.truncate and not truncates else params.top_p
