import pytest

from conformative_client import Server, Settings, generate
from tests.client.fake import FakeServer


@pytest.fixture(autouse=True)
def no_key(monkeypatch):
    monkeypatch.delenv("VLLM_API_KEY", raising=False)


@pytest.fixture
def fake():
    with FakeServer() as server:
        yield server


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def sample(fake, out):
    """`generate` against the fake, with short pauses. Keywords go to whatever takes them."""

    def call(prompts=("a",), out=out, **options):
        def take(kind):
            return {name: options.pop(name) for name in kind.model_fields if name in options}

        server = Server(**{"url": fake.url, "backoff_s": 0.001, **take(Server)})
        settings = Settings(**take(Settings))
        return generate(prompts, out, settings, server, **options)

    return call
