"""Configurations with the public shapes of models that CI cannot download."""

import json

SEVEN_B = {
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "tie_word_embeddings": False,
}
MULTI_HEAD = SEVEN_B | {"intermediate_size": 11008, "max_position_embeddings": 4096}
GROUPED = SEVEN_B | {"intermediate_size": 14336, "num_key_value_heads": 8}
CONFIGS = {  # the paper's models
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
    | {"model_type": "mistral", "vocab_size": 32768, "max_position_embeddings": 32768}
    | {"sliding_window": None},
    "olmo": MULTI_HEAD | {"model_type": "olmo", "vocab_size": 50304},
    "olmo2": MULTI_HEAD | {"model_type": "olmo2", "vocab_size": 100352},
}


def sizes(vocab, hidden, mlp, layers, heads, kv_heads, context, *, tied=False, **rest):
    return rest | {
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": context,
        "tie_word_embeddings": tied,
    }


def text_only(architecture, model_type, config):
    return {"architectures": [f"{architecture}ForCausalLM"], "model_type": model_type, **config}


def wrapped(architecture, model_type, text, /, **vision):
    """A language model beside an image encoder, whose own sizes do not matter here."""
    return {
        "architectures": [f"{architecture}ForConditionalGeneration"],
        "model_type": model_type,
        "tie_word_embeddings": text["tie_word_embeddings"],
        "text_config": text,
        "vision_config": vision,
    }


FULL, SLIDING = ["full_attention"], ["sliding_attention"]
RECENT = {
    "qwen3_moe": text_only(  # Qwen3-30B-A3B
        "Qwen3Moe",
        "qwen3_moe",
        sizes(151936, 2048, 6144, 48, 32, 4, 40960, head_dim=128, norm_topk_prob=True)
        | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    ),
    "olmoe": text_only(  # OLMoE-1B-7B
        "Olmoe",
        "olmoe",
        sizes(50304, 2048, 1024, 16, 16, 16, 4096, num_experts=64, num_experts_per_tok=8),
    ),
    "mixtral": text_only(  # Mixtral-8x7B
        "Mixtral",
        "mixtral",
        sizes(32000, 4096, 14336, 32, 32, 8, 32768, num_local_experts=8, num_experts_per_tok=2),
    ),
    "gemma3": wrapped(  # gemma-3-27b
        "Gemma3",
        "gemma3",
        sizes(262208, 5376, 21504, 62, 32, 16, 131072, tied=True, model_type="gemma3_text")
        | {"head_dim": 128, "sliding_window": 1024, "query_pre_attn_scalar": 168},
        model_type="siglip_vision_model",
        image_size=896,
        patch_size=14,
    ),
    "gemma4": wrapped(  # gemma-4-31B
        "Gemma4",
        "gemma4",
        sizes(262144, 5376, 21504, 60, 32, 16, 262144, tied=True, model_type="gemma4_text")
        | {"head_dim": 256, "sliding_window": 1024, "layer_types": (SLIDING * 5 + FULL) * 10}
        | {"global_head_dim": 512, "num_global_key_value_heads": 4, "attention_k_eq_v": True}
        | {"hidden_size_per_layer_input": 0, "final_logit_softcapping": 30.0},
        model_type="gemma4_vision",
    ),
    "gemma4_e2b": wrapped(  # gemma-4-E2B: each layer has embeddings, and most borrow their keys
        "Gemma4",
        "gemma4",
        sizes(262144, 1536, 6144, 35, 8, 1, 131072, tied=True, model_type="gemma4_text")
        | {"head_dim": 256, "sliding_window": 512, "layer_types": (SLIDING * 4 + FULL) * 7}
        | {"global_head_dim": 512, "num_kv_shared_layers": 20, "use_double_wide_mlp": True}
        | {"hidden_size_per_layer_input": 256, "final_logit_softcapping": 30.0},
        model_type="gemma4_vision",
    ),
    "mistral3": wrapped(  # Mistral-Small-3.1-24B
        "Mistral3",
        "mistral3",
        sizes(131072, 5120, 32768, 40, 32, 8, 131072, model_type="mistral")
        | {"head_dim": 128, "sliding_window": None},
        model_type="pixtral",
        image_size=1540,
        patch_size=14,
    ),
    "qwen3_5": wrapped(  # Qwen3.5-9B
        "Qwen3_5",
        "qwen3_5",
        sizes(248320, 4096, 12288, 32, 16, 4, 262144, model_type="qwen3_5_text")
        | {"head_dim": 256, "layer_types": (["linear_attention"] * 3 + FULL) * 8}
        | {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_conv_kernel_dim": 4}
        | {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "mamba_ssm_dtype": "float32"},
        model_type="qwen3_5",
    ),
    "granite4": text_only(  # granite-4.0-h-tiny
        "GraniteMoeHybrid",
        "granitemoehybrid",
        sizes(100352, 1536, 512, 40, 12, 4, 131072, tied=True, position_embedding_type="nope")
        | {"layer_types": (["mamba"] * 5 + ["attention"] + ["mamba"] * 4) * 4}
        | {"mamba_n_heads": 48, "mamba_d_head": 64, "mamba_d_state": 128, "mamba_n_groups": 1}
        | {"num_local_experts": 64, "num_experts_per_tok": 6, "shared_intermediate_size": 1024},
    ),
    "olmo3": text_only(  # Olmo-3-7B
        "Olmo3",
        "olmo3",
        sizes(100278, 4096, 11008, 32, 32, 32, 65536)
        | {"sliding_window": 4096, "layer_types": (SLIDING * 3 + FULL) * 8},
    ),
    "smollm3": text_only(  # SmolLM3-3B
        "SmolLM3", "smollm3", sizes(128256, 2048, 11008, 36, 16, 4, 65536, tied=True)
    ),
}


def write_config(parent, name, **changes):
    folder, shape = parent / name, (CONFIGS | RECENT)[name]
    folder.mkdir(parents=True)
    architecture = f"{shape['model_type'].capitalize()}ForCausalLM"
    config = {"architectures": [architecture], "dtype": "bfloat16", **shape, **changes}
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)
