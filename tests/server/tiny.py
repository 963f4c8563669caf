"""Tiny random pairs of real architectures."""

from copy import deepcopy
from pathlib import Path

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
)

INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"
BASE = "HuggingFaceTB/SmolLM2-135M"

SHAPE = {
    "vocab_size": 49152,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,  # With less, a GPU would fall back on FlexAttention.
    "max_position_embeddings": 512,
    "initializer_range": 0.3,  # large enough for peaked distributions that depend on the context
    "pad_token_id": None,
}
HEADS_FILL_WIDTH = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}


def auto_class(config):
    return AutoModelForImageTextToText if config.sub_configs else AutoModelForCausalLM


def write_model(folder, family, tokenizer, *, seed, stop_id, wrapper=None, **settings):
    """`wrapper` is the configuration of a multimodal model to put around it."""
    torch.manual_seed(seed)
    config = AutoConfig.for_model(family, **SHAPE | {"eos_token_id": stop_id} | settings)
    if wrapper:
        tied = config.tie_word_embeddings
        config = AutoConfig.for_model(
            **deepcopy(wrapper), text_config=config.to_dict(), tie_word_embeddings=tied
        )
    model = auto_class(config).from_config(config)
    for name, weight in model.named_parameters():
        if "norm" in name or "bias" in name:  # These start as constants, which would hide mistakes.
            weight.data += 0.2 * torch.randn_like(weight)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def smollm2_tokenizers():
    return AutoTokenizer.from_pretrained(INSTRUCT), AutoTokenizer.from_pretrained(BASE)


def tiny_pair(
    folder,
    family="llama",
    *,
    both=None,
    instruct=None,
    base=None,
    added_tokens=(),
    tokenizers=smollm2_tokenizers,
):
    """Write a pair under `folder`, and return the instruct's folder and the base's.

    `both`, `instruct` and `base` are settings for the models' configurations.
    """
    folder, both = Path(folder), both or {}
    tuned, plain = tokenizers()
    tuned.add_tokens(list(added_tokens))
    return (
        write_model(
            folder / "instruct", family, tuned, seed=1, stop_id=2, **both | (instruct or {})
        ),
        write_model(
            folder / "base",
            tokenizer=plain,
            seed=2,
            stop_id=0,
            **{"family": family} | both | (base or {}),
        ),
    )
