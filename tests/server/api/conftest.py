import json

import openai
import pytest

from benchmarks.harness import Server
from tests.server.api.pair import CREATIVE, KEY
from tests.server.tiny import tiny_pair


@pytest.fixture(scope="session")
def server():
    """The default pair, in float32 so that it can be held to an oracle."""
    flags = f"""
        --served-model-name pair --dtype float32 --max-model-len 512 --expose-base
        --kv-cache-memory-bytes 400000000 --alias creative={json.dumps(CREATIVE).replace(" ", "")}
        --enable-auto-tool-choice --tool-call-parser hermes
    """.split()
    flags += ["--allowed-origins", '["https://friend.test"]']
    with Server(*flags, key=KEY) as server:
        yield server


@pytest.fixture(scope="session")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0) as client:
        yield client


@pytest.fixture(scope="session")
def tiny_folders(tmp_path_factory):
    return tiny_pair(tmp_path_factory.mktemp("tiny"))
