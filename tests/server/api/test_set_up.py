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
from vllm.engine.protocol import EngineClient
from vllm.entrypoints.generate import api_router
from vllm.entrypoints.launchers.launcher import NoSignalServer
from vllm.entrypoints.openai.completion.protocol import CompletionRequest

from conformative_server import api
from conformative_server.api import app, handlers
from conformative_server.pair.config import ARCHITECTURE, PairConfig

HANDLERS = [
    "openai_serving_chat",
    "openai_serving_chat_batch",
    "openai_serving_completion",
    "openai_serving_responses",
    "anthropic_serving_messages",
    "cohere_serving_chat_v2",
]


def engine(architecture=ARCHITECTURE):
    config = Mock(architectures=[architecture], hf_config=Mock(conformative={"base": "base"}))
    config.towers.pair = PairConfig(base="base")
    return Mock(EngineClient, model_config=config)


@pytest.fixture
def state(monkeypatch):
    """What vLLM's set-up leaves behind for the batch runner, with our hooks in place."""
    monkeypatch.setattr(api_router, "init_generate_state", AsyncMock())
    monkeypatch.setattr(api_router, "register_generate_api_routers", Mock())
    monkeypatch.setattr(handlers.cards, "extend", Mock())
    api._extend_set_up()
    models = Mock(base_model_paths=[Namespace(name="pair")])
    parts = {"engine_client": engine(), "openai_serving_models": models}
    return State(parts | {name: Mock() for name in HANDLERS} | {"args": Namespace(input_file="in")})


def set_up(state):
    asyncio.run(api_router.init_generate_state(state.engine_client, state))


def test_only_the_batch_runner_may_lack_an_app(state):
    set_up(state)
    assert isinstance(state.openai_serving_chat.create_chat_completion, handlers.PairHandler)
    state.args = Namespace()
    with pytest.raises(AttributeError, match="'app'"):
        set_up(state)


@pytest.mark.parametrize("name", HANDLERS)
def test_a_renamed_handler_stops_start_up(state, name):
    delattr(state, name)
    with pytest.raises(AttributeError, match=name):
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


def test_a_pair_that_missed_its_set_up_is_not_served(monkeypatch):
    monkeypatch.setattr(NoSignalServer, "__init__", NoSignalServer.__init__)  # to be restored
    api._check_before_listening()
    config = uvicorn.Config(FastAPI(), log_config=None)
    config.app.state.any_name = engine("LlamaForCausalLM")
    assert NoSignalServer(config).config is config
    config.app.state.any_name = engine()
    with pytest.raises(RuntimeError, match="without a pair's options and guards"):
        NoSignalServer(config)
