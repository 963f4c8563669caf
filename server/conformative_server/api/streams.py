"""vLLM answers 200 to a stream before the engine has accepted it. This waits for the verdict."""

import asyncio
import json
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from http import HTTPStatus
from typing import Any

from openai.types.responses import ResponseErrorEvent
from vllm.entrypoints.anthropic.protocol import translate_error_type
from vllm.entrypoints.serve.engine.protocol import ErrorInfo, ErrorResponse
from vllm.entrypoints.serve.exception_handling.error_response import create_error_response
from vllm.exceptions import VLLMError

# A refusal comes at once. A request that is still silent after this is waiting in the queue.
PATIENCE_S = 1.0
# The Responses API sends these before it asks the engine.
_PREAMBLE = ("response.created", "response.in_progress")
# Anthropic's events give a kind of error and no status. A kind's lowest status stands for it.
_STATUSES = {translate_error_type(s): s.value for s in reversed(HTTPStatus) if s >= 400}

Stream = AsyncGenerator[Any, None]  # of server-sent events, or of the Responses API's objects


async def start(
    stream: Stream, settings: dict[str, Any], spread: Mapping[str, int]
) -> Stream | ErrorResponse:
    """The same stream with `settings` in its first event and `spread` in its usage, or the error
    that it opens with."""
    opening = asyncio.create_task(_opening(stream))
    try:
        await asyncio.wait([opening], timeout=PATIENCE_S)
    except asyncio.CancelledError:
        opening.cancel()
        raise
    if opening.done():
        for error in filter(None, map(_error_in, opening.result())):
            await stream.aclose()
            return ErrorResponse(error=error)
    return _resume(opening, stream, settings, spread)


async def with_error_event(stream: Stream) -> Stream:
    """For the Responses API, where vLLM drops the connection when the engine fails a request."""
    count = 0
    async with aclosing(stream):
        try:
            async for event in stream:
                yield event
                count += 1
        except VLLMError as raised:
            error = create_error_response(raised).error
            fields = {"code": error.type, "message": error.message, "param": error.param}
            # OpenAI's client raises only for an event that has `error`.
            yield ResponseErrorEvent.model_validate(
                {"type": "error", "sequence_number": count, "error": error, **fields}
            )


async def _opening(stream: Stream) -> list[Any]:
    """The events up to the first that needed the engine."""
    events = []
    async for event in stream:
        events.append(event)
        if isinstance(event, str) or event.type not in _PREAMBLE:
            break
    return events


def _error_in(event: Any) -> ErrorInfo | None:
    if not isinstance(event, str):
        return event.error if event.type == "error" else None
    if not event.startswith(('data: {"error"', "event: error")):
        return None
    error = json.loads(event.partition("data: ")[2])["error"]
    return ErrorInfo(**{"code": _STATUSES.get(error["type"])} | error)


async def _resume(
    opening: asyncio.Task[list[Any]],
    stream: Stream,
    settings: dict[str, Any],
    spread: Mapping[str, int],
) -> Stream:
    async with aclosing(stream):
        for index, event in enumerate(await opening):
            yield event if index else _with_settings(event, settings)
        async for event in stream:
            yield _with_spread(event, spread) if spread else event


def _with_spread(event: Any, spread: Mapping[str, int]) -> Any:
    if isinstance(event, str):
        head, usage, rest = event.partition('"usage":{')  # In a reply's text, quotes are escaped.
        return f'{head}{usage}"spread":{json.dumps(spread)},{rest}' if usage else event
    if (response := dict(event).get("response")) and response.usage:
        response.usage.spread = dict(spread)
    return event


def _with_settings(event: Any, settings: dict[str, Any]) -> Any:
    if isinstance(event, str):
        return event.replace("{", f'{{"conformative":{json.dumps(settings)},', 1)
    event.response.conformative = settings
    return event
