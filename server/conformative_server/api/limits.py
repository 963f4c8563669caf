"""How much one request may ask for, and how many may wait."""

import os
from typing import Any

import msgspec
from fastapi import HTTPException
from pydantic import BaseModel
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from vllm.entrypoints.serve.engine.protocol import ErrorInfo, ErrorResponse
from vllm.exceptions import MaxQueuedTokensError, QueueOverflowError

from conformative import UserError
from conformative.options import OptionError

BODY_VARIABLE = "CONFORMATIVE_MAX_BODY_MB"
DEFAULT_BODY_MB = 16  # several times a context of a million tokens
MIN_QUEUE = 1024
BATCHES_QUEUED = 8
QUEUE_ERRORS = QueueOverflowError, MaxQueuedTokensError

_encode = msgspec.msgpack.Encoder(
    enc_hook=lambda v: dict(v) if isinstance(v, BaseModel) else None
).encode


def setting(variable: str, default: int) -> int:
    """A limit from the environment. Raises `UserError`."""
    value = os.environ.get(variable) or str(default)
    if not value.isdecimal() or not int(value):
        raise UserError(f"{variable} must be a whole number above 0, not {value!r}.")
    return int(value)


def max_body_mb() -> int:
    return setting(BODY_VARIABLE, DEFAULT_BODY_MB)


def bound_queue(vllm_config: Any) -> None:
    """Give --max-num-queued-reqs a default that grows with what the engines can run at once."""
    scheduler = vllm_config.scheduler_config
    if scheduler.max_num_queued_reqs is None:
        batch = scheduler.max_num_seqs * vllm_config.parallel_config.data_parallel_size
        scheduler.max_num_queued_reqs = max(MIN_QUEUE, BATCHES_QUEUED * batch)


def check_values(request: BaseModel) -> None:
    """Refuse what cannot be sent to the engine, which vLLM finds out only after queueing it."""
    for field, value in request:
        try:
            _encode(value)
        except (UnicodeEncodeError, OverflowError):
            raise OptionError(field, "holds invalid Unicode or an integer over 64 bits") from None


def check_samples(request: Any, engine_client: Any) -> None:
    """Refuse all of a request that the queue has no room for, before any of it starts."""
    field = "messages" if "messages" in type(request).model_fields else "prompt"
    prompts = getattr(request, field)
    several = isinstance(prompts, list) and prompts and isinstance(prompts[0], str | list)
    n = request.n if "n" in type(request).model_fields else 1
    num_samples = (n or 1) * (len(prompts) if several else 1)
    limit = engine_client.vllm_config.scheduler_config.max_num_queued_reqs
    if limit is not None and num_samples > limit:
        raise OptionError(
            "n", f"a request may ask for {limit} samples (n times its prompts), not {num_samples}"
        )
    engine_client.check_admission(num_samples)


def as_too_many_requests(error: ErrorResponse) -> ErrorResponse:
    """vLLM reports a full queue as 503, which load balancers take for a broken server."""
    if error.error.message not in (kind().message for kind in QUEUE_ERRORS):
        return error
    message = "The queue is full. Retry soon."
    return ErrorResponse(error=ErrorInfo(message=message, type="Too Many Requests", code=429))


class BodyLimit:
    """Starlette's own limit answers in plain text, which OpenAI clients cannot read."""

    def __init__(self, app: ASGIApp) -> None:
        self.app, self.limit_mb = app, max_body_mb()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        received = 0

        async def receive_within_limit() -> Message:
            nonlocal received
            self._check(int(Headers(scope=scope).get("content-length", 0)))
            message = await receive()
            received += len(message.get("body", b""))
            self._check(received)
            return message

        await self.app(scope, receive_within_limit if scope["type"] == "http" else receive, send)

    def _check(self, size: int) -> None:
        if size > self.limit_mb * 2**20:
            raise HTTPException(413, f"The request's body is larger than {self.limit_mb} MiB.")
