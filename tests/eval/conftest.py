import signal

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.eval.fakes import FakeModels


@pytest.fixture(autouse=True)
def _own_cache_and_signals(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("CONFORMATIVE_CACHE", str(tmp_path_factory.mktemp("cache")))
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP)}
    yield
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.fixture
def fake():
    with FakeModels() as server:
        yield server


@pytest.fixture(scope="session")
def word_tokenizer(tmp_path_factory):
    """A folder whose tokenizer makes a token of each word."""
    folder = tmp_path_factory.mktemp("words")
    tokenizer = Tokenizer(models.WordLevel({"?": 0}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    return str(folder)
