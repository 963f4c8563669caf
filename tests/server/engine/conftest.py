import pytest

from tests.server import oracle


@pytest.fixture(scope="module", autouse=True)
def in_process():
    """Engines share this process, so that each starts in a second or two."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
        yield
    oracle.model.cache_clear()
    oracle.tokenizer.cache_clear()
