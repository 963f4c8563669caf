"""Adds a pair's names to vLLM's list of models, each with the settings that it implies."""

from collections.abc import Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from huggingface_hub import ResolvedRevision
from vllm.config import ModelConfig
from vllm.entrypoints.openai.models.protocol import BaseModelPath

from conformative_server.api.names import Name
from conformative_server.engine.towers import Towers

requested_name: ContextVar[str | None] = ContextVar("requested_name", default=None)


def extend(models: Any, names: Mapping[str, Name], towers: Towers) -> None:
    instruct = models.base_model_paths[0].model_path  # as the operator typed it
    models.base_model_paths += [BaseModelPath(name, instruct) for name in names]
    first_name, list_models = models.model_name, models.show_available_models
    checkpoints = {"instruct": instruct, "base": towers.pair.base if towers.pair.has_base else None}
    for name, model in towers.models.items():
        checkpoints[f"{name}_revision"] = _commit(model)
        if model.quantization:
            checkpoints[f"{name}_quantization"] = model.quantization

    async def list_with_settings() -> Any:
        cards = await list_models()
        for card in cards.data:
            implied = names.get(card.id, Name()).options({})
            options = towers.pair.resolve(implied).model_dump(exclude_none=True)
            card.conformative = {**checkpoints, "settings": options}
        return cards

    models.show_available_models = list_with_settings
    # Replies then carry the name that was asked for, with no rewriting of each chunk.
    models.model_name = lambda lora_request=None: requested_name.get() or first_name(lora_request)


def _commit(config: ModelConfig) -> str | None:
    """A branch can move. With HF_HUB_OFFLINE, vLLM swaps the name for its folder in the cache."""
    folder = Path(config.model)
    if folder.parent.name == "snapshots":
        return folder.name
    revision = config.revision
    return revision.resolved if isinstance(revision, ResolvedRevision) else revision
