"""Whether this vLLM, and a given pair of models, can be served."""

from importlib import metadata

from packaging.requirements import Requirement

from conformative import UserError
from conformative_server.pair import PairConfig


def check_vllm_version() -> str:
    """The installed version of vLLM. Raises `UserError` outside the range in pyproject.toml."""
    requirements = map(Requirement, metadata.requires("conformative") or ())
    supported = next(r.specifier for r in requirements if r.name == "vllm")
    installed = metadata.version("vllm")
    if not supported.contains(installed, prereleases=True):
        raise UserError(f"vLLM {installed} is installed, but Conformative needs vllm{supported}.")
    return installed


def check_pair(instruct: str, pair: PairConfig, revision: str | None = None) -> None:
    """Run the start-up checks, which load no weights. Raises `UserError` about the base."""
    from vllm.config import ModelConfig
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    ModelConfig(instruct, revision=revision, hf_overrides=pair.hf_overrides())
