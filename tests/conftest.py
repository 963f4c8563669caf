"""Settings that must be in place before any test imports vLLM."""

import os

import pytest

os.environ.update(CONFORMATIVE_DEVICE="cpu", VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
os.environ.pop("VLLM_API_KEY", None)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A folder's tests share engines and servers, so one process runs them all."""
    for item in items:
        item.add_marker(pytest.mark.xdist_group(item.path.parent.name))
