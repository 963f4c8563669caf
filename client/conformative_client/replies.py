"""What a server's reply means: a completion, or one of three kinds of failure."""

import time
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple

import httpx
from pydantic import BaseModel, Field, ValidationError

from conformative_client.endings import Ending, ending_of
from conformative_client.reasoning import split_reasoning
from conformative_client.values import parse_json

_MAX_ERROR_CHARS = 400


class Rejected(Exception):
    """This request failed, and would again. Others may not."""


class Transient(Exception):
    """This request may succeed later."""

    def __init__(self, problem: str, status: int | None = None, retry_after_s: float = 0) -> None:
        super().__init__(problem)
        self.status = status  # None when no whole reply came
        self.retry_after_s = retry_after_s


class Fatal(Exception):
    """No request can succeed until the user changes something."""


class Completion(NamedTuple):
    text: str
    reasoning: str | None
    finish_reason: str
    prompt_tokens: int | None
    completion_tokens: int | None
    extras: dict[str, Any]  # logprobs and tool calls, when the request asked for them
    ignored: list[str]  # request fields that the server says it does not know


class _Message(BaseModel):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None  # its name on some servers
    refusal: str | None = None
    tool_calls: Any = None


class _Choice(BaseModel):
    text: str | None = None
    message: _Message = _Message()
    finish_reason: str | None = None
    stop_reason: Any = None  # vLLM's: the stop string, which the text lacks
    logprobs: Any = None
    token_ids: list[int] | None = None


class _Usage(BaseModel):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _Settings(BaseModel):
    ignored: list[str] = []


class _Reply(BaseModel):
    choices: list[_Choice] = Field(min_length=1)
    usage: _Usage | None = None
    conformative: _Settings = _Settings()


def parse_completions(response: httpx.Response, n: int) -> list[Completion | Rejected]:
    try:
        reply = _Reply.model_validate_json(response.content)
    except ValidationError:
        raise Transient(f"not a completion: {error_text(response)}", response.status_code) from None
    if len(reply.choices) < n:
        raise Transient(f"the reply has {len(reply.choices)} of {n} samples", response.status_code)
    results: list[Completion | Rejected] = []
    for choice in reply.choices[:n]:
        usage = reply.usage or _Usage()
        if n > 1:  # The reply's own count is of them all.
            usage = usage.model_copy(update={"completion_tokens": len(choice.token_ids or ())})
        try:
            results.append(_completion(choice, usage, reply.conformative.ignored))
        except Rejected as error:
            results.append(error)
    return results


def _completion(choice: _Choice, usage: _Usage, ignored: list[str]) -> Completion:
    message, finish_reason = choice.message, choice.finish_reason
    ending = Ending.BROKEN if finish_reason is None else ending_of(finish_reason)
    # A vLLM server that is shutting down answers 200, with the text so far and "abort".
    if ending is Ending.BROKEN:
        raise Transient(f"the reply broke off (finish_reason {finish_reason})")
    if ending is Ending.WITHHELD or message.refusal:
        raise Rejected(f"the server withheld the text: {message.refusal or finish_reason}")
    text = message.content if choice.text is None else choice.text
    reasoning = message.reasoning or message.reasoning_content
    if text and not reasoning:
        text, reasoning = split_reasoning(text, ending is Ending.CUT_OFF)
    if not (text or "").strip() and not message.tool_calls:
        if ending is Ending.CUT_OFF and (reasoning or not text):
            raise Rejected("the tokens ran out before the text began. Raise --max-tokens")
        # A model that ends its turn at once gives a result, but only if no token is unexplained.
        most = len(text or "") + (len(stop) if isinstance(stop := choice.stop_reason, str) else 1)
        if reasoning or text is None or not 0 < (usage.completion_tokens or 0) <= most:
            raise Rejected("the reply has no text")
    extras = {"logprobs": choice.logprobs, "tool_calls": message.tool_calls}
    return Completion(
        text or "",
        reasoning or None,
        str(finish_reason),
        usage.prompt_tokens,
        usage.completion_tokens,
        {name: value for name, value in extras.items() if value},
        ignored,
    )


def error_text(response: httpx.Response) -> str:
    """The message of an OpenAI-shaped error, or else the body, as one short printable line."""
    try:
        text = str(parse_json(response.text)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        text = response.text
    # Some servers quote the key that they were sent.
    if key := response.request.headers.get("Authorization", "").partition(" ")[2]:
        text = text.replace(key, "[key]")
    line = " ".join(text.split())[:_MAX_ERROR_CHARS]
    return "".join(filter(str.isprintable, line)).rstrip(".") or response.reason_phrase


def retry_after_s(response: httpx.Response) -> float:
    """The Retry-After header, which is a number of seconds or a date; 0 without one."""
    value = response.headers.get("Retry-After", "")
    if value.replace(".", "", 1).isdecimal():
        return float(value)
    try:
        return max(0.0, parsedate_to_datetime(value).timestamp() - time.time())
    except ValueError:
        return 0.0
