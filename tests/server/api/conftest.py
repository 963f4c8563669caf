import openai
import pytest

from tests.server.api.pair import KEY
from tests.server.tiny import tiny_pair


@pytest.fixture(scope="session")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0) as client:
        yield client


@pytest.fixture(scope="session")
def tiny_folders(tmp_path_factory):
    return tiny_pair(tmp_path_factory.mktemp("tiny"))
