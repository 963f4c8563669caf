"""Adds a pair's guards, schema and playground to the FastAPI app that vLLM has built."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from fastapi import Depends, FastAPI
from fastapi.routing import APIRoute
from prometheus_fastapi_instrumentator.middleware import PrometheusInstrumentatorMiddleware
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.responses import RedirectResponse
from starlette.staticfiles import StaticFiles
from vllm.engine.protocol import EngineClient
from vllm.entrypoints.serve.exception_handling.handlers.http import http_exception_handler
from vllm.entrypoints.serve.middleware.authenticate import AuthenticationMiddleware

from conformative.options import Options
from conformative_server.api import errors, lifecycle, limits
from conformative_server.api.access import Access
from conformative_server.api.cards import Models
from conformative_server.api.fields import sent_body
from conformative_server.api.health import Heartbeat
from conformative_server.pair.config import is_pair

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


def serve_http(serve: Callable[..., Any], app: FastAPI, *args: Any, **kwargs: Any) -> Any:
    if is_pair(app.state.engine_client.model_config):
        _extend(app)
    return serve(app, *args, **kwargs)


def init_server(init: Callable[..., None], server: Any, config: Any, **kwargs: Any) -> None:
    state, middleware = config.app.state, [each.cls for each in config.app.user_middleware]
    engines = (value for name in state if isinstance(value := state[name], EngineClient))
    serves_pair = any(is_pair(engine.model_config) for engine in engines)
    if serves_pair and not (
        errors.Gate in middleware and isinstance(state.openai_serving_models, Models)
    ):
        raise RuntimeError("This vLLM set up its server without a pair's options and guards.")
    init(server, config, **kwargs)


def _extend(app: FastAPI) -> None:
    limits.bound_queue(app.state.vllm_config)
    heartbeat = Heartbeat(app.state.engine_client)
    lifecycle.watch(app, heartbeat)
    _document_options(app)
    _keep_invoked_body(app)
    errors.hide_client_errors()

    for path in WITHDRAWN:
        _remove_route(app, path)
    app.mount("/playground", StaticFiles(directory=Path(__file__).parent / "playground", html=True))
    app.add_route("/", lambda request: RedirectResponse("playground/"), include_in_schema=False)
    # Reached only with vLLM's offline docs, which leave ReDoc out because it loads from elsewhere.
    app.add_api_route("/redoc", lambda: RedirectResponse("docs"), include_in_schema=False)

    app.exception_handler(HTTPException)(http_exception_handler)
    for crash in AttributeError, LookupError, RecursionError:
        app.add_exception_handler(crash, errors.refuse_if_malformed)

    # Innermost, so that refusals are counted in /metrics and readable by the allowed origins.
    app.user_middleware = [
        *(m for m in app.user_middleware if m.cls is not AuthenticationMiddleware),
        Middleware(errors.CompleteRefusals),
        Middleware(errors.Gate, Access(app.state.args)),
        Middleware(errors.Gate, partial(lifecycle.unavailable, heartbeat)),
        Middleware(limits.BodyLimit),
    ]
    _rebuild_middleware(app)


def _rebuild_middleware(app: FastAPI) -> None:
    """Built a second time, the HTTP metrics find their names taken and silently count nothing."""
    built: Any = app.middleware_stack
    while not isinstance(built, PrometheusInstrumentatorMiddleware):
        built = built.app
    for cls, _, kwargs in app.user_middleware:
        if cls is PrometheusInstrumentatorMiddleware:
            kwargs["instrumentations"] = built.instrumentations
    app.middleware_stack = app.build_middleware_stack()


def _keep_invoked_body(app: FastAPI) -> None:
    """/invocations overwrites `model`, and tries each request type in turn on the same body."""
    route = _remove_route(app, "/invocations")
    app.post(route.path, dependencies=[*route.dependencies, Depends(sent_body)])(route.endpoint)


def _remove_route(app: FastAPI, path: str) -> APIRoute:
    """Raises if there is none, since vLLM may now serve the same thing at another path."""
    routes = [r for r in app.routes if isinstance(r, APIRoute) and r.path == path]
    if not routes:
        raise LookupError(f"vLLM has no route {path}")
    for route in routes:
        app.routes.remove(route)
    return routes[0]


def _document_options(app: FastAPI) -> None:
    vllm_openapi = app.openapi

    def openapi() -> dict[str, Any]:
        schema, options = vllm_openapi(), Options.model_json_schema()
        for name in REQUEST_SCHEMAS:
            schema["components"]["schemas"][name]["properties"] |= options["properties"]
        return schema

    app.openapi = openapi  # type: ignore[method-assign]
