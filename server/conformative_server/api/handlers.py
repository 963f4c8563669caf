"""Gives vLLM's request handlers a pair's options and names, and reports what took effect.

Chat, text completions, Responses, Messages, /invocations and the batch runner all pass here.
"""

from collections import Counter as Tally
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from typing import Any, NoReturn, override

from prometheus_client import Counter
from starlette.datastructures import State
from starlette.requests import Request
from vllm import SamplingParams
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.entrypoints.serve.engine.serving import BaseServing
from vllm.exceptions import VLLMValidationError

from conformative.options import OptionError
from conformative_server import hooks
from conformative_server.api import cards, fields, limits, messages, streams
from conformative_server.api.dispatch import HAS_TICKET, Ticket, ticket
from conformative_server.engine.plan import SAMPLING_FIELDS, Plan
from conformative_server.engine.towers import Towers
from conformative_server.pair.config import is_pair

Create = Callable[[Any, Request | None], Awaitable[Any]]

TEXT_ONLY = "A pair reads text only. Send no image, audio or video."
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


async def init_state(
    init: Callable[..., Awaitable[None]], engine: Any, state: State, *args: Any, **kwargs: Any
) -> None:
    """Raises if vLLM lacks anything that we override or set: it would ignore the options."""
    await init(engine, state, *args, **kwargs)
    if not is_pair(engine.model_config):
        return
    for schema, relied_on in RELIED_ON.items():
        if missing := relied_on - schema.model_fields.keys():
            raise AttributeError(f"vLLM's {schema.__name__} has no field {min(missing)}")
    for name, ours in SUBCLASSES.items():
        if (handler := getattr(state, name)) is not None:  # Cohere's is off by default.
            handler.__class__ = hooks.subclass(type(handler), ours)
    state.openai_serving_models.add_names()


class Handler(BaseServing):
    async def _serve(self, create: Create, request: Any, raw_request: Request | None) -> Any:
        # The raw body still tells `true` from 1 inside `vllm_xargs`.
        body = await fields.sent_body(raw_request) if raw_request else dict(request)
        if not request.model and body.get("model") is not None:
            request.model = str(body["model"])
        cards.requested_name.set(request.model)
        try:
            plan, ignored = self._plan(request, body)
            settings = plan.settings | ({"ignored": ignored} if ignored else {})
            ticket.set(own := _ticket(plan, body, raw_request))
            request.vllm_xargs = (dict(request).get("vllm_xargs") or {}) | HAS_TICKET
            limits.check_samples(request, self.engine_client)
            reply = await create(request, raw_request)
            if isinstance(reply, AsyncGenerator):
                reply = await streams.start(self._events(reply), settings, own.usage)
        except OptionError as error:
            raise VLLMValidationError(str(error), parameter=error.field) from None
        except limits.QUEUE_ERRORS as error:
            reply = self.create_error_response(error)
        except ValueError as error:
            if str(error).endswith("is not a multimodal model"):  # though its checkpoint may be
                raise VLLMValidationError(TEXT_ONLY) from None
            raise

        if isinstance(reply, ErrorResponse):
            return limits.as_too_many_requests(reply)
        REQUESTS.labels(plan.mode, f"{plan.gamma:z.1f}").inc()
        if not isinstance(reply, AsyncGenerator):
            reply.conformative = settings
            if own.usage and reply.usage:
                reply.usage.spread = dict(own.usage)
        return reply

    def _plan(self, request: Any, body: Mapping[str, Any]) -> tuple[Plan, list[str]]:
        """The request's plan, and the fields of its body that nothing reads."""
        options = self.models.options(request.model, fields.options_in(body))
        ignored = fields.ignored(body, self._read(request, body))
        values = dict(request)
        if values.get("use_beam_search"):
            raise OptionError("use_beam_search", "beam search does not sample, so it cannot mix")
        sources = self.default_sampling_params, values
        sampling = {k: s[k] for s in sources for k in SAMPLING_FIELDS if s.get(k) is not None}
        plan = Plan.resolve(options, SamplingParams(**sampling), Towers.of(self.model_config))
        if plan.base_only and not isinstance(request, CompletionRequest):
            raise OptionError("model", "the base alone serves text completions only")
        limits.check_values(request)
        return plan, ignored

    def _read(self, request: Any, body: Mapping[str, Any]) -> set[str]:
        """Finish what vLLM has read from `body` into `request`, and return the fields left over."""
        return set(request.model_extra)

    def _events(self, stream: streams.Stream) -> streams.Stream:
        return stream


class Chat(Handler):
    @override
    async def create_chat_completion(self, request: Any, raw_request: Any = None) -> Any:
        return await self._serve(super().create_chat_completion, request, raw_request)


class Completions(Handler):
    @override
    async def create_completion(self, request: Any, raw_request: Any = None) -> Any:
        return await self._serve(super().create_completion, request, raw_request)


class BatchedChat(Handler):
    @override
    async def create_batch_chat_completion(self, request: Any, raw_request: Any = None) -> Any:
        return await self._serve(super().create_batch_chat_completion, request, raw_request)

    def _read(self, request: Any, body: Mapping[str, Any]) -> set[str]:
        """vLLM makes a chat request of each conversation, which samples by the extra fields too."""
        passed_on = ChatCompletionRequest.model_fields.keys() & SamplingParams.__struct_fields__
        return super()._read(request, body) - passed_on


class Responses(Handler):
    @override
    async def create_responses(self, request: Any, raw_request: Any = None) -> Any:
        return await self._serve(super().create_responses, request, raw_request)

    @override
    def _convert_generation_error_to_streaming_response(self, error: Exception) -> NoReturn:
        """vLLM would make an event of it, and crash when its own schema refuses that."""
        raise error

    def _events(self, stream: streams.Stream) -> streams.Stream:
        return streams.with_error_event(stream)


class Messages(Chat):
    @override
    def messages_full_converter(self, chat: Any) -> Any:
        return messages.with_ours(super().messages_full_converter(chat), chat)

    def _read(self, request: Any, body: Mapping[str, Any]) -> set[str]:
        return messages.restore(request, body)


SUBCLASSES = {
    "openai_serving_models": cards.Models,
    "openai_serving_chat": Chat,
    "openai_serving_chat_batch": BatchedChat,
    "openai_serving_completion": Completions,
    "openai_serving_responses": Responses,
    "anthropic_serving_messages": Messages,
    "cohere_serving_chat_v2": Chat,
}


def _ticket(plan: Plan, body: Mapping[str, Any], raw_request: Request | None) -> Ticket:
    """Two callers who differ in any way that we can see share no memory of replies."""
    caller: list[str | None] = [str(body.get(field)) for field in CALLER_FIELDS]
    if isinstance(metadata := body.get("metadata"), dict) and "user_id" in metadata:  # Anthropic's
        caller.append(str(metadata["user_id"]))
    caller += [raw_request.headers.get(name) for name in CALLER_HEADERS] if raw_request else []
    address = raw_request.client.host if raw_request and raw_request.client else None
    return Ticket(plan, Tally(), tuple(caller), address)
