import pytest

from tests.server.tiny import tiny_pair


@pytest.fixture(scope="session")
def small_pair(tmp_path_factory):
    return tiny_pair(tmp_path_factory.mktemp("pair"), base={"num_hidden_layers": 1})
