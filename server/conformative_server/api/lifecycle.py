"""What the server says when it is ready, and how it behaves when it is stuck or ends."""

import json
import shlex
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from threading import Event
from typing import Any

from fastapi import FastAPI
from starlette.responses import JSONResponse
from starlette.routing import get_route_path
from starlette.types import Scope

from conformative_server.api.access import KEY_VARIABLE, PROBES, api_keys
from conformative_server.api.errors import refusal
from conformative_server.api.health import Heartbeat

engine_died = Event()  # vLLM then ends the server as if it had been asked to


def watch(app: FastAPI, heartbeat: Heartbeat) -> None:
    vllm_lifespan, state = app.router.lifespan_context, app.state

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with vllm_lifespan(app), heartbeat.beating():
            # Reading the flag now stops start-up if vLLM no longer sets it.
            if not state.draining and state.vllm_config.parallel_config._api_process_rank == 0:
                print(greeting(state.args, state.openai_serving_models.model_name()), flush=True)
            yield
            if state.engine_client.errored and not state.draining:
                engine_died.set()

    app.router.lifespan_context = lifespan


def greeting(args: Any, model: str) -> str:
    host = "localhost" if args.uds or args.host in (None, "", "0.0.0.0", "::") else args.host
    scheme = "https" if args.ssl_certfile else "http"
    url = f"{scheme}://{f'[{host}]' if ':' in host else host}:{args.port}"
    messages = [{"role": "user", "content": "Write a story about a lighthouse."}]
    body = {"model": model, "messages": messages, "max_tokens": 100}
    curl = [f"curl {url}/v1/chat/completions -H 'Content-Type: application/json'"]
    if args.uds:
        curl.append(f"--unix-socket {shlex.quote(args.uds)}")
    if api_keys(args):
        curl.append(f'-H "Authorization: Bearer ${KEY_VARIABLE}"')
    curl.append(f"-d {shlex.quote(json.dumps(body))}")
    return f"\nConformative is ready. Open {url}/playground/ or try:\n\n  {' '.join(curl)}\n"


def unavailable(heartbeat: Heartbeat, scope: Scope) -> JSONResponse | None:
    """After SIGTERM, vLLM stays healthy and answers new requests with 200 and no text."""
    path = get_route_path(scope)
    if scope["app"].state.draining and path != "/metrics":
        return refusal(503, "The server is shutting down.")
    if path in PROBES and heartbeat.stalled:
        return refusal(503, f"The engine has made no progress for {heartbeat.limit_s} s.")
    return None
