"""Gives vLLM's request handlers a pair's options and names, and reports what took effect.

Chat, text completions, Responses, Messages, /invocations and the batch runner all pass here.
"""

from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from typing import Any

from prometheus_client import Counter
from starlette.datastructures import State
from starlette.requests import Request
from vllm import SamplingParams
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.exceptions import VLLMValidationError

from conformative_server.api import cards, limits, streams
from conformative_server.api.names import Name, extra_names, refuse_misspellings, requested_options
from conformative_server.engine.admission import effective_top_p
from conformative_server.engine.plan import Plan
from conformative_server.engine.towers import Towers
from conformative_server.options import OptionError, Options

HANDLERS = {
    "openai_serving_chat": "create_chat_completion",
    "openai_serving_chat_batch": "create_batch_chat_completion",
    "openai_serving_completion": "create_completion",
    "openai_serving_responses": "create_responses",
    "anthropic_serving_messages": "create_chat_completion",
    "cohere_serving_chat_v2": "create_chat_completion",
}
SAMPLING_FIELDS = ("temperature", "top_p", "top_k", "min_p")
MAX_FIELDS = 256

REQUESTS = Counter(
    "conformative_requests",
    "Accepted requests, by the models that they run and by gamma to one decimal.",
    ["mode", "gamma"],
)


def extend(state: State) -> None:
    towers, models = Towers.of(state.engine_client.model_config), state.openai_serving_models
    names = extra_names([path.name for path in models.base_model_paths], towers.pair)
    cards.extend(models, names, towers)
    for attribute, method in HANDLERS.items():
        if handler := getattr(state, attribute, None):
            setattr(handler, method, PairHandler(handler, getattr(handler, method), names, towers))


class PairHandler:
    """Stands in for `create`, a method of one of vLLM's handlers."""

    def __init__(
        self,
        handler: Any,
        create: Callable[..., Awaitable[Any]],
        names: Mapping[str, Name],
        towers: Towers,
    ) -> None:
        self.handler, self.create, self.names, self.towers = handler, create, names, towers

    async def __call__(self, request: Any, raw_request: Request | None = None) -> Any:
        # The raw body, already parsed, still tells `true` from 1 inside `vllm_xargs`.
        body = await raw_request.json() if raw_request else dict(request)
        if raw_request and not request.model:
            request.model = getattr(raw_request.state, "invoked_model", None)
        cards.requested_name.set(request.model)
        try:
            settings = self._apply_options(request, body)
            limits.check_values(request)
            limits.check_samples(request, self.handler.engine_client)
            reply = await self.create(request, raw_request)
            if isinstance(reply, AsyncGenerator):
                reply = await streams.start(reply, settings)
        except OptionError as error:
            raise VLLMValidationError(str(error), parameter=error.field) from None
        except limits.QUEUE_ERRORS as error:
            reply = self.handler.create_error_response(error)

        if isinstance(reply, ErrorResponse):
            return limits.as_too_many_requests(reply)
        REQUESTS.labels(settings["mode"], f"{settings['gamma']:z.1f}").inc()
        if not isinstance(reply, AsyncGenerator):
            reply.conformative = settings
        return reply

    def _apply_options(self, request: Any, body: Mapping[str, Any]) -> dict[str, Any]:
        """Put the options where the engine reads them, and return the settings for the reply."""
        xargs = body.get("vllm_xargs") or {}
        if not isinstance(xargs, dict):
            raise OptionError("vllm_xargs", "must be an object")
        ignored = [k for k, v in request.model_extra.items() if v is not None and not _is_read(k)]
        if len(body) + len(xargs) > MAX_FIELDS:
            raise OptionError("body", f"has more than {MAX_FIELDS} fields")
        unknown = (body.keys() - type(request).model_fields.keys()) | xargs.keys()
        refuse_misspellings(k for k in sorted(unknown) if not _is_read(k))
        if getattr(request, "use_beam_search", False):
            raise OptionError("use_beam_search", "beam search does not sample, so it cannot mix")

        requested = requested_options(body, self.names.get(request.model, Name({})))
        request.vllm_xargs = (getattr(request, "vllm_xargs", None) or {}) | requested
        settings = self._settings(request)
        if settings["mode"] == "base" and not isinstance(request, CompletionRequest):
            raise OptionError("model", "the base alone serves text completions only")
        return settings | ({"ignored": ignored} if ignored else {})

    def _settings(self, request: Any) -> dict[str, Any]:
        defaults, pair = self.handler.default_sampling_params, self.towers.pair
        given = {k: v for k in SAMPLING_FIELDS if (v := getattr(request, k)) is not None}
        params = SamplingParams(
            **{k: defaults[k] for k in SAMPLING_FIELDS if k in defaults} | given,
            extra_args=request.vllm_xargs,
        )
        plan = Plan.of(params, pair)
        params.top_p = effective_top_p(params, plan.options, self.towers)
        mode = "instruct" if not plan.reads_base else "mixed" if plan.reads_instruct else "base"
        sampling = {k: getattr(params, k) for k in SAMPLING_FIELDS}
        return {"mode": mode, **plan.options.model_dump(exclude_none=True), **sampling}


def _is_read(field: str) -> bool:
    return field in Options.model_fields or field == "vllm_xargs"
