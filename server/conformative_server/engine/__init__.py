"""The pair as one vLLM model. Everything here leans on vLLM's internals, hence the check."""

from conformative_server.pair.compatibility import check_vllm_version

check_vllm_version()
