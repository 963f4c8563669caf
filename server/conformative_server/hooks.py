"""The entry point that vLLM calls in each of its processes. It leaves other models as they are."""

from functools import cache

from conformative import UserError
from conformative_server.pair.compatibility import check_vllm_version
from conformative_server.pair.config import ARCHITECTURE


@cache
def register() -> None:
    from vllm import ModelRegistry

    ModelRegistry.register_model(ARCHITECTURE, f"conformative_server.engine.model:{ARCHITECTURE}")
    try:
        check_vllm_version()
    except UserError:
        return  # Other models still work. Loading a pair imports `engine`, which raises this again.

    from conformative_server import api
    from conformative_server.api import contest
    from conformative_server.engine import admission, configuration, scheduling

    configuration.install()
    admission.install()
    scheduling.install()
    contest.install()
    api.install()
