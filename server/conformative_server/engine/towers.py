"""Each model of the pair gets its own vLLM configuration, as if it were served alone."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from typing import Any, Self

from pydantic import ValidationError
from vllm.config import LoadConfig, ModelConfig, VllmConfig, replace
from vllm.tokenizers import cached_get_tokenizer

from conformative import UserError
from conformative.validation import describe
from conformative_server import hooks
from conformative_server.decoding.roles import Vocabulary
from conformative_server.engine.reasoning import markers_in_use
from conformative_server.pair.checkpoint import Checkpoint
from conformative_server.pair.config import PairConfig
from conformative_server.pair.vocabulary import read_vocabulary


@dataclass(frozen=True)
class Towers:
    pair: PairConfig
    instruct: ModelConfig
    base: ModelConfig  # With no base, the instruct stands in as the source of its facts.
    vocabulary: Vocabulary

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The pair has arrived in another of vLLM's processes."""
        vars(self).update(state)
        hooks.install()

    @classmethod
    def of(cls, model_config: ModelConfig) -> Self:
        """What `read` found at start-up. It travels to the workers inside `model_config`."""
        return model_config.towers

    @classmethod
    def read(cls, config: ModelConfig, pair: PairConfig) -> Self:
        """Read both models' configurations and tokenizers. Raises `UserError` if they won't do."""
        assert isinstance(config.hf_overrides, dict)
        overrides = {k: v for k, v in config.hf_overrides.items() if k not in pair.hf_overrides()}
        instruct = replace(config, hf_overrides=overrides, language_model_only=True)
        base = _read_base(config, pair) if pair.has_base else instruct
        with _reading(Checkpoint("instruct", instruct.model)):
            _tokenizer(instruct)
        for tower in instruct, base:
            _check_architecture(tower, instruct)
        return cls(pair, instruct, base, _vocabulary(instruct, base, {}))

    def with_reasoning(self, markers: dict[str, str]) -> Self:
        vocabulary = _vocabulary(self.instruct, self.base, markers) if markers else self.vocabulary
        return type(self)(self.pair, self.instruct, self.base, vocabulary)

    @property
    def models(self) -> dict[str, ModelConfig]:
        """The towers that are loaded."""
        return {"instruct": self.instruct} | ({"base": self.base} if self.pair.has_base else {})

    def base_quant_config(self, load_config: LoadConfig) -> Any:
        """Raises `UserError` if the method does not suit the base's checkpoint or the device."""
        with _reading(Checkpoint("base", self.pair.base)):
            return VllmConfig.get_quantization_config(self.base, load_config)

    @property
    def tokenizer(self) -> Any:
        return _tokenizer(self.instruct)

    def encode_for_base(self, text: str, max_length: int) -> list[int]:
        tokenizer = _tokenizer(self.base)
        # A longer text has too many tokens whatever it holds, so the rest need not be read.
        return tokenizer.encode(text[: max_length * tokenizer.max_chars_per_token])

    def vllm_config(self, name: str, shared: VllmConfig) -> VllmConfig:
        """The configuration to build the tower called `name` from."""
        config = copy(shared)
        config.model_config = self.models[name]
        config.model_config.max_model_len = shared.model_config.max_model_len
        # Compiled graphs are cached by configuration, and two towers may have equal ones.
        config.model_config.hf_config.conformative_tower = name
        if shared.load_config.load_format != "dummy":
            config.model_config.maybe_untie_word_embeddings()
        if name == "base":
            config.quant_config = self.base_quant_config(shared.load_config)
            # A window here overrides every layer's, so it suits only models with one kind of layer.
            kinds = getattr(self.base.hf_text_config, "layer_types", None) or ()
            config.cache_config = copy(shared.cache_config)
            config.cache_config.sliding_window = (
                self.base.get_sliding_window() if set(kinds) <= {"sliding_attention"} else None
            )
        return config


def _read_base(config: ModelConfig, pair: PairConfig) -> ModelConfig:
    checkpoint = Checkpoint("base", pair.base, pair.base_revision, config.hf_token)
    source = checkpoint.source()
    with _reading(checkpoint):
        base = ModelConfig(
            source,
            revision=pair.base_revision,
            quantization=pair.base_quantization,
            dtype=config.dtype,
            language_model_only=True,
            trust_remote_code=config.trust_remote_code,
            hf_token=config.hf_token,
            config_format=config.config_format,
            model_impl=config.model_impl,
            enforce_eager=config.enforce_eager,
            disable_sliding_window=config.disable_sliding_window,
        )
        _tokenizer(base)
    return base


def _check_architecture(tower: ModelConfig, instruct: ModelConfig) -> None:
    """vLLM sets its scheduler and workers up for the instruct model, which the base must suit."""
    kinds = set(getattr(tower.hf_text_config, "layer_types", None) or ())
    unusual = ", ".join(sorted(kinds - {"attention", "full_attention", "sliding_attention"}))
    traits = {
        f"has layers of another kind ({unusual})": unusual and not tower.is_hybrid,
        "has an encoder": tower.is_encoder_decoder,
        "does not generate text": tower.runner_type != "generate",
        "has no attention layers": tower.is_attention_free,
        "uses latent attention": tower.use_mla,
        "lays out its own KV cache": tower.supports_kv_cache_grouping,
        "has experts, and the instruct model has none": tower.is_moe > instruct.is_moe,
        "has recurrent layers, and the instruct model none": tower.is_hybrid > instruct.is_hybrid,
    }
    for trait, present in traits.items():
        if present:
            raise unsuited(tower, trait)


def unsuited(tower: ModelConfig, trait: str) -> UserError:
    return UserError(f"{tower.model} cannot be part of a pair: {tower.architectures[0]} {trait}.")


def _vocabulary(instruct: ModelConfig, base: ModelConfig, reasoning: dict[str, str]) -> Vocabulary:
    return read_vocabulary(
        _tokenizer(instruct),
        _tokenizer(base),
        base_width=base.get_vocab_size(),
        stop_ids=_stop_ids(instruct),
        base_stop_ids=_stop_ids(base),
        reasoning=reasoning or markers_in_use(_tokenizer(instruct)),
    )


def _tokenizer(config: ModelConfig) -> Any:
    return cached_get_tokenizer(
        config.tokenizer,
        tokenizer_mode="hf",
        revision=config.tokenizer_revision,
        trust_remote_code=config.trust_remote_code,
    )


def _stop_ids(config: ModelConfig) -> list[int]:
    ids = config.try_get_generation_config().get("eos_token_id", [])
    return [ids] if isinstance(ids, int) else ids or []


@contextmanager
def _reading(checkpoint: Checkpoint) -> Iterator[None]:
    """Turn a library's complaint about a model's files into one line that names the model."""
    try:
        yield
    except Exception as error:  # The tokenizers library raises nothing narrower.
        message = describe(error) if isinstance(error, ValidationError) else str(error)
        raise checkpoint.error(" ".join(message.split())) from None
