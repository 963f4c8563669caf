"""vLLM turns a request in Anthropic's format into a chat request, and drops unknown fields."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError
from vllm.entrypoints.anthropic.protocol import (
    AnthropicMessagesRequest,
    AnthropicMessagesResponse,
    AnthropicUsage,
)
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

from conformative.options import OptionError

HONOURED = {
    "allowed_token_ids",
    "bad_words",
    "frequency_penalty",
    "ignore_eos",
    "include_stop_str_in_output",
    "logit_bias",
    "min_p",
    "presence_penalty",
    "repetition_detection",
    "repetition_penalty",
    "seed",
    "skip_special_tokens",
    "stop_token_ids",
    "use_beam_search",  # to be refused as on the other routes
}
REFUSED = {
    "logprobs": "the reply has no place for them",
    "n": "the reply holds one sample",
    "prompt_logprobs": "the reply has no place for them",
    "response_format": "use output_config",
    "stop": "use stop_sequences",
    "structured_outputs": "use output_config",
}


class Usage(AnthropicUsage):
    spread: dict[str, int] | None = None


class MessagesResponse(AnthropicMessagesResponse):
    usage: Usage
    conformative: dict[str, Any]


def restore(request: ChatCompletionRequest, body: Mapping[str, Any]) -> set[str]:
    """Give `request` the sampling fields in `body`, and return the fields that remain unread."""
    dropped = body.keys() - AnthropicMessagesRequest.model_fields.keys()
    given = {k: body[k] for k in sorted(dropped & {*HONOURED, *REFUSED}) if body[k] is not None}
    try:
        chat = ChatCompletionRequest.model_validate({"messages": [], **given})
    except ValidationError as error:
        raise OptionError.first_of(error) from None
    for field in given:
        if field in HONOURED:
            setattr(request, field, getattr(chat, field))
        elif getattr(chat, field) != getattr(_DEFAULTS, field):
            raise OptionError(field, f"not in Anthropic's format: {REFUSED[field]}")
    return dropped - given.keys()


def with_ours(reply: AnthropicMessagesResponse, chat: Any) -> MessagesResponse:
    """Carry what we added to a chat reply into the reply that was made from it."""
    usage = Usage(**dict(reply.usage), spread=chat.usage.model_extra.get("spread"))
    return MessagesResponse(**dict(reply) | {"usage": usage, "conformative": chat.conformative})


_DEFAULTS = ChatCompletionRequest(messages=[])
