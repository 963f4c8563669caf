"""Settings that must be in place before any test imports vLLM."""

import os

os.environ.update(CONFORMATIVE_DEVICE="cpu", VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
os.environ.pop("VLLM_API_KEY", None)
