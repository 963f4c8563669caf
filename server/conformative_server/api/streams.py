"""vLLM answers 200 to a stream before the engine has accepted it. This waits for the verdict."""

import asyncio
import json
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from vllm.entrypoints.serve.engine.protocol import ErrorResponse

# A refusal comes at once. A request that is still silent after this is waiting in the queue.
PATIENCE_S = 1.0
# The Responses API sends these before it asks the engine.
_PREAMBLE = ("response.created", "response.in_progress")

Stream = AsyncGenerator[Any, None]  # of server-sent events, or of the Responses API's objects


async def start(stream: Stream, settings: dict[str, Any]) -> Stream | ErrorResponse:
    """The same stream with `settings` in its first event, or the error that it opens with."""
    opening = asyncio.create_task(_opening(stream))
    try:
        await asyncio.wait([opening], timeout=PATIENCE_S)
    except asyncio.CancelledError:
        opening.cancel()
        raise
    if opening.done():
        for event in opening.result():
            if isinstance(event, str) and event.startswith('data: {"error"'):
                await stream.aclose()
                return ErrorResponse.model_validate_json(event.removeprefix("data: "))
    return _resume(opening, stream, settings)


async def _opening(stream: Stream) -> list[Any]:
    """The events up to the first that needed the engine."""
    events = []
    async for event in stream:
        events.append(event)
        if getattr(event, "type", None) not in _PREAMBLE:
            break
    return events


async def _resume(
    opening: asyncio.Task[list[Any]], stream: Stream, settings: dict[str, Any]
) -> Stream:
    async with aclosing(stream):
        for index, event in enumerate(await opening):
            yield event if index else _with_settings(event, settings)
        async for event in stream:
            yield event


def _with_settings(event: Any, settings: dict[str, Any]) -> Any:
    if isinstance(event, str):
        return event.replace("{", f'{{"conformative":{json.dumps(settings)},', 1)
    event.response.conformative = settings
    return event
