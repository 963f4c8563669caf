"""Adds a pair's guards, schema and playground to the FastAPI app that vLLM has built."""

from pathlib import Path
from typing import Any

from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.responses import RedirectResponse
from starlette.staticfiles import StaticFiles
from vllm.entrypoints.serve.exception_handling.handlers.http import http_exception_handler
from vllm.entrypoints.serve.middleware.authenticate import AuthenticationMiddleware
from vllm.exceptions import MaxQueuedTokensError, QueueOverflowError

from conformative_server.api import lifecycle, limits
from conformative_server.api.access import Access
from conformative_server.api.errors import refusal
from conformative_server.options import Options

# These would read the truncated mixture as if it were one model's scores, drop a request's
# options, or resize the engine.
WITHDRAWN = (
    "/generative_scoring",
    "/v1/decisions",
    "/v1/systemone",
    "/inference/v1/generate",
    "/scale_elastic_ep",
    "/is_scaling_elastic_ep",
)
REQUEST_SCHEMAS = (
    "ChatCompletionRequest",
    "BatchChatCompletionRequest",
    "CompletionRequest",
    "ResponsesRequest",
    "AnthropicMessagesRequest",
)


def extend(app: FastAPI) -> None:
    limits.bound_queue(app.state.vllm_config)
    lifecycle.watch(app)
    _document_options(app)

    app.router.routes[:] = [r for r in app.routes if getattr(r, "path", None) not in WITHDRAWN]
    app.mount("/playground", StaticFiles(directory=Path(__file__).parent / "playground", html=True))
    app.add_route("/", lambda request: RedirectResponse("playground/"), include_in_schema=False)

    for full in QueueOverflowError, MaxQueuedTokensError:
        app.add_exception_handler(full, lambda *_: refusal(429, "The queue is full. Retry soon."))
    app.add_exception_handler(HTTPException, http_exception_handler)

    # Innermost, so that refusals are counted in /metrics and readable by the allowed origins.
    app.user_middleware = [
        *(m for m in app.user_middleware if m.cls is not AuthenticationMiddleware),
        Middleware(Access, args=app.state.args),
        Middleware(lifecycle.Draining),
        Middleware(limits.BodyLimit),
    ]
    app.middleware_stack = app.build_middleware_stack()


def _document_options(app: FastAPI) -> None:
    vllm_openapi = app.openapi

    def openapi() -> dict[str, Any]:
        schema, options = vllm_openapi(), Options.model_json_schema()
        for name in REQUEST_SCHEMAS:
            schema["components"]["schemas"][name]["properties"] |= options["properties"]
        return schema

    app.openapi = openapi  # type: ignore[method-assign]
