"""Refusals in OpenAI's shape, told to the caller and not to the log."""

import json
import logging
import re
from collections.abc import Callable
from http import HTTPStatus
from traceback import walk_tb

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from vllm.entrypoints.anthropic.serving import _StreamError
from vllm.exceptions import GracefulHTTPError, VLLMClientError

from conformative_server.api.fields import sent_fields

RETRY_AFTER_S = {429: 1, 503: 5}


def refusal(status: int, message: str) -> JSONResponse:
    error = {"message": message, "type": HTTPStatus(status).phrase, "param": None, "code": status}
    headers = {"WWW-Authenticate": "Bearer"} if status == 401 else None
    return JSONResponse({"error": error}, status, headers)


async def refuse_if_malformed(request: Request, error: Exception) -> JSONResponse:
    """vLLM's validators assume the types that they have yet to check, and crash on others."""
    functions = {frame.f_code.co_name for frame, _ in walk_tb(error.__traceback__)}
    if not functions & {"validate_python", "raw_decode"}:  # pydantic's and json's
        raise error
    return refusal(400, f"A field has the wrong type or is nested too deeply: {error}")


class Gate:
    """Answers with the refusal that `check` gives for a request, if it gives one."""

    def __init__(self, app: ASGIApp, check: Callable[[Scope], JSONResponse | None]) -> None:
        self.app, self.check = app, check

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refused = None if scope["type"] == "lifespan" else self.check(scope)
        await (refused or self.app)(scope, receive, send)


class CompleteRefusals:
    """vLLM's lack `Retry-After`, and often name a bad field only in the message, or as `body.X`."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start: Message | None = None

        async def send_completed(message: Message) -> None:
            nonlocal start
            if status := message.get("status"):
                headers = MutableHeaders(scope=message)
                if status in RETRY_AFTER_S:
                    headers["Retry-After"] = str(RETRY_AFTER_S[status])
                if status == 400 and headers.get("content-type") == JSONResponse.media_type:
                    start = message  # held back until the body's length is known
                    return
            if start:
                message["body"] = _with_param(message["body"], sent_fields(Request(scope)))
                MutableHeaders(scope=start)["Content-Length"] = str(len(message["body"]))
                await send(start)
            await send(message)

        await self.app(scope, receive, send_completed)


def _with_param(body: bytes, sent: set[str]) -> bytes:
    match reply := json.loads(body):
        case {"error": {"param": str(param)} as error}:
            error["param"] = param.removeprefix("body.")
        case {"error": {"param": None, "message": str(message)} as error}:
            # Within a sentence, a plain word such as "model" need not mean the field.
            words = re.findall(r"^\w+|\b[a-z]+_\w+", message)
            error["param"] = next((word for word in words if word in sent), None)
    return json.dumps(reply).encode()


def hide_client_errors() -> None:
    """vLLM logs a traceback for each stream that it refuses, and some quote the request."""

    def is_our_fault(record: logging.LogRecord) -> bool:
        error = record.exc_info[1] if record.exc_info else None
        # The last repeats, for Anthropic's format, an error that has been through here already.
        return not isinstance(error, VLLMClientError | GracefulHTTPError | _StreamError)

    for handler in logging.getLogger("vllm").handlers:
        handler.addFilter(is_our_fault)
