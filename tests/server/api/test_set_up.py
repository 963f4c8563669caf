"""If vLLM changes something that the layer is attached to, start-up fails."""

import ast
import asyncio
from argparse import Namespace
from pathlib import Path
from unittest.mock import AsyncMock, Mock

import pytest
import uvicorn
from fastapi import FastAPI
from starlette.datastructures import State
from starlette.middleware import Middleware
from vllm.engine.protocol import EngineClient
from vllm.entrypoints.anthropic.serving import AnthropicServingMessages
from vllm.entrypoints.launchers.launcher import NoSignalServer
from vllm.entrypoints.openai.chat_completion.batch_serving import OpenAIServingChatBatch
from vllm.entrypoints.openai.chat_completion.serving import OpenAIServingChat
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.openai.completion.serving import OpenAIServingCompletion
from vllm.entrypoints.openai.models.serving import OpenAIServingModels
from vllm.entrypoints.openai.responses.serving import OpenAIServingResponses

from conformative_server import api, hooks
from conformative_server.api import app, dispatch, handlers
from conformative_server.api.cards import Models
from conformative_server.api.errors import Gate
from conformative_server.engine.plan import Plan
from conformative_server.pair.config import ARCHITECTURE, PairConfig

HANDLERS = {
    "openai_serving_models": OpenAIServingModels,
    "openai_serving_chat": OpenAIServingChat,
    "openai_serving_chat_batch": OpenAIServingChatBatch,
    "openai_serving_completion": OpenAIServingCompletion,
    "openai_serving_responses": OpenAIServingResponses,
    "anthropic_serving_messages": AnthropicServingMessages,
    "cohere_serving_chat_v2": OpenAIServingChat,
}


def engine(architecture=ARCHITECTURE):
    config = Mock(architectures=[architecture], towers=Mock(pair=PairConfig(base="base")))
    return Mock(EngineClient, model_config=config)


@pytest.fixture
def state():
    """What vLLM's set-up leaves behind."""
    state = State({name: object.__new__(cls) for name, cls in HANDLERS.items()})
    state.engine_client, models = engine(), state.openai_serving_models
    models.model_config = state.engine_client.model_config
    models.base_model_paths = [Namespace(name="pair", model_path="folder")]
    return state


def set_up(state):
    asyncio.run(handlers.init_state(AsyncMock(), state.engine_client, state))


@pytest.mark.parametrize("name", HANDLERS)
def test_a_renamed_handler_stops_start_up(state, name):
    delattr(state, name)
    with pytest.raises(AttributeError, match=name):
        set_up(state)


def test_a_renamed_method_stops_start_up(state, monkeypatch):
    monkeypatch.delattr(OpenAIServingCompletion, "create_completion")
    with pytest.raises(AttributeError, match="create_completion"):
        set_up(state)


def test_a_new_method_that_we_would_hide_stops_start_up(state, monkeypatch):
    monkeypatch.setattr(OpenAIServingChat, "_plan", None, raising=False)
    with pytest.raises(AttributeError, match="_plan"):
        set_up(state)


def test_a_renamed_field_stops_start_up(state, monkeypatch):
    monkeypatch.delitem(CompletionRequest.model_fields, "vllm_xargs")
    with pytest.raises(AttributeError, match="vllm_xargs"):
        set_up(state)


def test_no_attribute_is_optional():
    """Such a guard would turn a renaming into a step that is silently skipped."""
    guards = [
        f"{path.name}:{node.lineno}"
        for path in Path(api.__file__).parent.glob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call)
        and (ast.unparse(node.func), len(node.args)) in {("hasattr", 2), ("getattr", 3)}
    ]
    assert not guards


def test_a_renamed_route_stops_start_up():
    with pytest.raises(LookupError, match="/generative_scoring"):
        app._remove_route(FastAPI(), "/generative_scoring")


def test_a_pair_that_missed_its_set_up_is_not_served():
    hooks.install()
    config = uvicorn.Config(FastAPI(), log_config=None)
    config.app.state.any_name = engine("LlamaForCausalLM")
    assert NoSignalServer(config).config is config
    config.app.state.any_name = engine()
    for models, middleware in (Models, []), (OpenAIServingModels, [Middleware(Gate)]):
        config.app.state.openai_serving_models = object.__new__(models)
        config.app.user_middleware = middleware
        with pytest.raises(RuntimeError, match="without a pair's options and guards"):
            NoSignalServer(config)


def test_a_request_is_resolved_once(state, monkeypatch):
    resolve, sent = Mock(wraps=Plan.resolve), []
    monkeypatch.setattr(Plan, "resolve", resolve)

    async def create(self, request, raw_request):
        params = request.to_sampling_params(1, {})
        dispatch.generate(
            lambda *args: sent.append(args[2]), self.engine_client, "Once", params, "id"
        )
        return Namespace()

    monkeypatch.setattr(OpenAIServingCompletion, "create_completion", create)
    monkeypatch.setattr(handlers.limits, "check_samples", Mock())
    set_up(state)
    handler, config = state.openai_serving_completion, state.engine_client.model_config
    vars(handler).update(state._state, models=state.openai_serving_models, model_config=config)
    handler.default_sampling_params = {}
    reply = asyncio.run(handler.create_completion(CompletionRequest(prompt="Once", gamma=0.2)))
    assert Plan.of(sent[0], config.towers).settings == reply.conformative
    assert (reply.conformative["gamma"], resolve.call_count) == (0.2, 1)
