"""Whether this vLLM, and a given pair of models, can be served."""

from collections.abc import Mapping
from importlib import metadata
from typing import Any

from packaging.requirements import Requirement

from conformative import UserError
from conformative_server.pair.config import PairConfig


def check_vllm_version() -> str:
    """The installed version of vLLM. Raises `UserError` outside the range in pyproject.toml."""
    requirements = map(Requirement, metadata.requires("conformative") or ())
    supported = next(r.specifier for r in requirements if r.name == "vllm")
    installed = metadata.version("vllm")
    if not supported.contains(installed, prereleases=True):
        raise UserError(f"vLLM {installed} is installed, but Conformative needs vllm{supported}.")
    return installed


def check_checkpoints(instruct: str, pair: PairConfig, engine_args: Mapping[str, Any]) -> None:
    """Raise `UserError` for a missing model or weights, which would fail in each vLLM worker."""
    if engine_args.get("data_parallel_size_local") == 0:
        return  # The engines, and so the weights, are on other machines.
    token, load_format = engine_args.get("hf_token"), engine_args.get("load_format", "auto")
    for checkpoint in pair.checkpoints(instruct, engine_args.get("revision"), token):
        checkpoint.check_weights(load_format.lower(), engine_args.get("download_dir"))


def check_pair(instruct: str, pair: PairConfig, revision: str | None = None) -> str:
    """Run the start-up checks, which load no weights. Raises `UserError` about the base."""
    from vllm.config import ModelConfig
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    ModelConfig(instruct, revision=revision, hf_overrides=pair.hf_overrides())
    return "the architectures and vocabularies suit each other"
