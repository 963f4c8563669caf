import signal
import sys

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from conformative_eval.study import servers
from tests.eval.fakes import FakeModels

FAKE_SERVE = """
import os, sys, threading
from tests.client.fake import FakeServer, pair_cards
print(os.getpid(), *sys.argv[1:], flush=True)
fake = FakeServer(port=int(sys.argv[-1]))
if "none" in sys.argv:
    assert "--expose-base" not in sys.argv
    fake.cards = pair_cards(base=None, gamma=1.0)
fake.start()
threading.Event().wait()
"""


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


@pytest.fixture
def fake_serve(monkeypatch, pytestconfig):
    """In place of `conformative serve`, a fake that logs its process id and its arguments."""
    monkeypatch.chdir(pytestconfig.rootpath)
    monkeypatch.setattr(servers, "SERVE", (sys.executable, "-c", FAKE_SERVE))


@pytest.fixture(scope="session")
def word_tokenizer(tmp_path_factory):
    """A folder whose tokenizer makes a token of each word."""
    folder = tmp_path_factory.mktemp("words")
    tokenizer = Tokenizer(models.WordLevel({"?": 0}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    return str(folder)
