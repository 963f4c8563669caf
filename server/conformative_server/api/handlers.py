"""Gives vLLM's request handlers a pair's options and names, and reports what took effect.

Chat, text completions, Responses, Messages, /invocations and the batch runner all pass here.
"""

from collections import Counter as Tally
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from typing import Any

from prometheus_client import Counter
from starlette.datastructures import State
from starlette.requests import Request
from vllm import SamplingParams
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.exceptions import VLLMValidationError

from conformative.options import OptionError
from conformative_server.api import cards, fields, limits, messages, streams
from conformative_server.api.contest import Ticket, ticket
from conformative_server.api.names import Name, extra_names
from conformative_server.engine.admission import effective_top_p
from conformative_server.engine.plan import Plan
from conformative_server.engine.towers import Towers

SAMPLING_FIELDS = ("temperature", "top_p", "top_k", "min_p")
CALLER_FIELDS = ("user", "safety_identifier", "cache_salt")
CALLER_HEADERS = ("authorization", "x-api-key", "x-openwebui-user-id")
# vLLM's requests accept any field, so after a renaming these would be set or tested in vain.
RELIED_ON = {
    ChatCompletionRequest: {"vllm_xargs", "use_beam_search", *messages.HONOURED},
    CompletionRequest: {"vllm_xargs", "use_beam_search"},
    ResponsesRequest: {"vllm_xargs"},
}

REQUESTS = Counter(
    "conformative_requests",
    "Accepted requests, by the models that they run and by gamma to one decimal.",
    ["mode", "gamma"],
)


def extend(state: State) -> None:
    """Raises if vLLM lacks anything that we wrap or set: it would serve, and ignore the options."""
    for schema, relied_on in RELIED_ON.items():
        if missing := relied_on - schema.model_fields.keys():
            raise AttributeError(f"vLLM's {schema.__name__} has no field {min(missing)}")
    towers, models = Towers.of(state.engine_client.model_config), state.openai_serving_models
    names = extra_names([path.name for path in models.base_model_paths], towers.pair)

    handlers = [
        (PairHandler, state.openai_serving_chat, "create_chat_completion"),
        (BatchHandler, state.openai_serving_chat_batch, "create_batch_chat_completion"),
        (PairHandler, state.openai_serving_completion, "create_completion"),
        (ResponsesHandler, state.openai_serving_responses, "create_responses"),
        (MessagesHandler, state.anthropic_serving_messages, "create_chat_completion"),
    ]
    if state.cohere_serving_chat_v2 is not None:  # It is off by default.
        handlers.append((PairHandler, state.cohere_serving_chat_v2, "create_chat_completion"))
    for kind, handler, method in handlers:
        setattr(handler, method, kind(handler, getattr(handler, method), names, towers))
    messages.keep_settings(state.anthropic_serving_messages)
    streams.pass_errors_on(state.openai_serving_responses)
    cards.extend(models, names, towers)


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
        defaults = handler.default_sampling_params
        self.defaults = {k: v for k in SAMPLING_FIELDS if (v := defaults.get(k)) is not None}

    async def __call__(self, request: Any, raw_request: Request | None = None) -> Any:
        # The raw body still tells `true` from 1 inside `vllm_xargs`.
        body = await fields.sent_body(raw_request) if raw_request else dict(request)
        if not request.model and body.get("model") is not None:
            request.model = str(body["model"])
        cards.requested_name.set(request.model)
        ticket.set(own := _ticket(body, raw_request))
        try:
            settings = self._apply_options(request, body)
            limits.check_values(request)
            limits.check_samples(request, self.handler.engine_client)
            reply = await self.create(request, raw_request)
            if isinstance(reply, AsyncGenerator):
                reply = await streams.start(self._events(reply), settings, own.usage)
        except OptionError as error:
            raise VLLMValidationError(str(error), parameter=error.field) from None
        except limits.QUEUE_ERRORS as error:
            reply = self.handler.create_error_response(error)

        if isinstance(reply, ErrorResponse):
            return limits.as_too_many_requests(reply)
        REQUESTS.labels(settings["mode"], f"{settings['gamma']:z.1f}").inc()
        if not isinstance(reply, AsyncGenerator):
            reply.conformative = settings
            if own.usage and reply.usage:
                reply.usage.spread = dict(own.usage)
        return reply

    def _read(self, request: Any, body: Mapping[str, Any]) -> set[str]:
        """Finish what vLLM has read from `body` into `request`, and return the fields left over."""
        return set(request.model_extra)

    def _events(self, stream: streams.Stream) -> streams.Stream:
        return stream

    def _apply_options(self, request: Any, body: Mapping[str, Any]) -> dict[str, Any]:
        """Put the options where the engine reads them, and return the settings for the reply."""
        options = self.names.get(request.model, Name()).options(fields.options_in(body))
        ignored = fields.ignored(body, self._read(request, body))
        values = dict(request)
        if values.get("use_beam_search"):
            raise OptionError("use_beam_search", "beam search does not sample, so it cannot mix")

        request.vllm_xargs = (values.get("vllm_xargs") or {}) | options
        settings = self._settings(request)
        if settings["mode"] == "base" and not isinstance(request, CompletionRequest):
            raise OptionError("model", "the base alone serves text completions only")
        return settings | ({"ignored": ignored} if ignored else {})

    def _settings(self, request: Any) -> dict[str, Any]:
        given = {k: v for k in SAMPLING_FIELDS if (v := getattr(request, k)) is not None}
        params = SamplingParams(**self.defaults | given, extra_args=request.vllm_xargs)
        plan = Plan.of(params, self.towers.pair)
        params.top_p = effective_top_p(params, plan.options, self.towers)
        mode = "instruct" if not plan.reads_base else "mixed" if plan.reads_instruct else "base"
        sampling = {k: getattr(params, k) for k in SAMPLING_FIELDS}
        return {"mode": mode, **plan.options.model_dump(exclude_none=True), **sampling}


def _ticket(body: Mapping[str, Any], raw_request: Request | None) -> Ticket:
    """Two callers who differ in any way that we can see share no memory of replies."""
    caller: list[str | None] = [str(body.get(field)) for field in CALLER_FIELDS]
    if isinstance(metadata := body.get("metadata"), dict) and "user_id" in metadata:  # Anthropic's
        caller.append(str(metadata["user_id"]))
    caller += [raw_request.headers.get(name) for name in CALLER_HEADERS] if raw_request else []
    address = raw_request.client.host if raw_request and raw_request.client else None
    return Ticket(tuple(caller), address, Tally())


class BatchHandler(PairHandler):
    def _read(self, request: Any, body: Mapping[str, Any]) -> set[str]:
        """vLLM makes a chat request of each conversation, which samples by the extra fields too."""
        passed_on = ChatCompletionRequest.model_fields.keys() & SamplingParams.__struct_fields__
        return super()._read(request, body) - passed_on


class ResponsesHandler(PairHandler):
    def _events(self, stream: streams.Stream) -> streams.Stream:
        return streams.with_error_event(stream)


class MessagesHandler(PairHandler):
    def _read(self, request: Any, body: Mapping[str, Any]) -> set[str]:
        return messages.restore(request, body)
