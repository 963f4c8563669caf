"""A pair in your own process, with no server."""

from typing import TYPE_CHECKING, Any

from conformative_server import environment
from conformative_server.pair.compatibility import check_checkpoints
from conformative_server.pair.config import DEFAULT_INSTRUCT, PairConfig
from conformative_server.pair.families import read_pair

if TYPE_CHECKING:
    from vllm import LLM


def load(instruct: str = DEFAULT_INSTRUCT, base: str | None = None, **settings: Any) -> "LLM":
    """A `vllm.LLM` for the pair. Call this before anything imports vLLM.

    `settings` are the fields of `PairConfig` and the arguments of `vllm.LLM`. A request's options
    go in `SamplingParams(extra_args={"gamma": 0.3})`.
    """
    environment.prepare()
    pair = read_pair(instruct, settings | {"base": base})
    settings = {name: v for name, v in settings.items() if name not in PairConfig.model_fields}
    check_checkpoints(instruct, pair, settings)

    from conformative_server.engine.llm import SpreadingLLM

    hf_overrides = settings.pop("hf_overrides", {}) | pair.hf_overrides()
    return SpreadingLLM(instruct, hf_overrides=hf_overrides, **settings)
