"""Settings that must be in place before any test imports vLLM, and the shared server."""

import gc
import json
import os

import pytest

from benchmarks.harness import Server
from conformative.__main__ import GC_THRESHOLD
from conformative_server import cpu
from tests.server.api.pair import CREATIVE, KEY

gc.set_threshold(GC_THRESHOLD)
ON_GPU = os.environ.setdefault("CONFORMATIVE_DEVICE", "cpu") == "gpu"  # as `make test-gpu` sets it
os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
os.environ["TRITON_F32_DEFAULT"] = "ieee"  # Triton's default keeps three digits of a float32.
os.environ.pop("VLLM_API_KEY", None)
# vLLM asks for the platform once. A test that restores the environment would undo what that sets.
cpu.platform()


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


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One process runs each file, and all the API's and the manual's, which share a server."""
    # An engine replaces functions throughout its process, so those tests go last.
    items.sort(key=lambda item: {"api": 0, "docs": 0, "engine": 2}.get(item.path.parent.name, 1))
    for item in items:
        group = "api" if item.path.parent.name in ("api", "docs") else item.path.stem
        apart = ON_GPU and "llm" not in item.fixturenames  # It starts an engine of its own.
        if not (apart or item.get_closest_marker("xdist_group")):
            item.add_marker(pytest.mark.xdist_group(group))
