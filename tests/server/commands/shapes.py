"""Configurations with the public shapes of the paper's models, which CI cannot download."""

import json

SEVEN_B = {
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "tie_word_embeddings": False,
}
MULTI_HEAD = SEVEN_B | {"intermediate_size": 11008, "max_position_embeddings": 4096}
GROUPED = SEVEN_B | {"intermediate_size": 14336, "num_key_value_heads": 8}
CONFIGS = {
    "gemma2": {
        "model_type": "gemma2",
        "vocab_size": 256000,
        "hidden_size": 3584,
        "intermediate_size": 14336,
        "num_hidden_layers": 42,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 256,
        "max_position_embeddings": 8192,
    },
    "llama3": GROUPED
    | {"model_type": "llama", "vocab_size": 128256, "max_position_embeddings": 131072},
    "mistral": GROUPED
    | {"model_type": "mistral", "vocab_size": 32768, "max_position_embeddings": 32768},
    "olmo": MULTI_HEAD | {"model_type": "olmo", "vocab_size": 50304},
    "olmo2": MULTI_HEAD | {"model_type": "olmo2", "vocab_size": 100352},
}


def write_config(parent, name, **changes):
    folder = parent / name
    folder.mkdir(parents=True)
    architecture = f"{CONFIGS[name]['model_type'].capitalize()}ForCausalLM"
    config = {"architectures": [architecture], "dtype": "bfloat16", **CONFIGS[name], **changes}
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)
