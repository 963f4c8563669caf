"""Adds a pair's names to vLLM's list of models, each with the settings that it implies."""

from collections.abc import Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any, override

from huggingface_hub import ResolvedRevision
from vllm.config import ModelConfig
from vllm.entrypoints.openai.models.protocol import BaseModelPath
from vllm.entrypoints.openai.models.serving import OpenAIServingModels

from conformative_server.api.names import Name, extra_names
from conformative_server.engine.towers import Towers

requested_name: ContextVar[str | None] = ContextVar("requested_name", default=None)


class Models(OpenAIServingModels):
    names: dict[str, Name]

    def add_names(self) -> None:
        served, pair = self.base_model_paths, Towers.of(self.model_config).pair
        self.names = extra_names([path.name for path in served], pair)
        served += [BaseModelPath(name, served[0].model_path) for name in self.names]

    def options(self, name: str, requested: Mapping[str, Any]) -> dict[str, Any]:
        return self.names.get(name, Name()).options(requested)

    @override
    def model_name(self, lora_request: Any = None) -> str:
        """Replies then carry the name that was asked for, with no rewriting of each chunk."""
        return requested_name.get() or super().model_name(lora_request)

    @override
    async def show_available_models(self) -> Any:
        towers, instruct = Towers.of(self.model_config), self.base_model_paths[0].model_path
        pair = towers.pair
        checkpoints = {"instruct": instruct, "base": pair.base if pair.has_base else None}
        for name, model in towers.models.items():
            checkpoints[f"{name}_revision"] = _commit(model)
            if model.quantization:
                checkpoints[f"{name}_quantization"] = model.quantization
        cards = await super().show_available_models()
        for card in cards.data:
            settings = pair.resolve(self.options(card.id, {})).model_dump(exclude_none=True)
            card.conformative = {**checkpoints, "settings": settings}
        return cards


def _commit(config: ModelConfig) -> str | None:
    """A branch can move. With HF_HUB_OFFLINE, vLLM swaps the name for its folder in the cache."""
    folder = Path(config.model)
    if folder.parent.name == "snapshots":
        return folder.name
    revision = config.revision
    return revision.resolved if isinstance(revision, ResolvedRevision) else revision
