"""Experts, multimodal wrappers and recurrent layers: tiny random pairs against the oracle."""

from itertools import count

import pytest

from tests.conftest import ON_GPU
from tests.server.engine.engines import (
    MIXED,
    STORY,
    TOLERANCE,
    WORDS,
    counter,
    engine,
    made_up_pair,
    request,
    worst_error,
)
from tests.server.oracle import Oracle
from tests.server.tiny import HEADS_FILL_WIDTH

FULL, SLIDING = "full_attention", "sliding_attention"
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}
WINDOWS = {"sliding_window": 16, "layer_types": [SLIDING, FULL]}
VISION = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
}
DELTA_NET = {
    "layer_types": ["linear_attention", FULL],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 16,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.25,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}
MAMBA = {
    "layer_types": ["mamba", "attention"],
    "mamba_n_heads": 8,
    "mamba_d_head": 32,
    "mamba_d_state": 16,
    "mamba_chunk_size": 16,
    "num_local_experts": 4,
    "shared_intermediate_size": 64,
    "attention_multiplier": 0.1,
    "logits_scaling": 2.0,
    "position_embedding_type": "nope",
}


def wrapper(model_type, /, **vision):
    return {"wrapper": {"model_type": model_type, "vision_config": VISION | vision}}


PAIRS = {
    "Qwen3-MoE": {"family": "qwen3_moe", "both": EXPERTS | {"moe_intermediate_size": 64}},
    "Qwen3-MoE over a dense base": {
        "family": "qwen3_moe",
        "instruct": EXPERTS | {"moe_intermediate_size": 64, "norm_topk_prob": True},
        "base": {"family": "qwen3"},
    },
    "OLMoE": {"family": "olmoe", "both": EXPERTS | HEADS_FILL_WIDTH},
    "Mixtral": {"family": "mixtral", "both": {"num_local_experts": 4}},
    "Gemma 3": {
        "family": "gemma3_text",
        "both": WINDOWS | wrapper("gemma3", image_size=224, patch_size=14),
    },
    "Gemma 4": {
        "family": "gemma4_text",
        "both": wrapper("gemma4", num_key_value_heads=1)
        | {"num_hidden_layers": 4, "sliding_window": 16, "layer_types": [SLIDING, FULL] * 2}
        | {"global_head_dim": 128, "num_kv_shared_layers": 2, "final_logit_softcapping": 8.0}
        | {
            "hidden_size_per_layer_input": 16,
            "vocab_size_per_layer_input": WORDS,
            "pad_token_id": 3,
        },
    },
    "Mistral Small 3": {
        "family": "mistral",
        "both": {"sliding_window": None} | wrapper("mistral3", model_type="pixtral"),
    },
    "Qwen3.5": {
        "family": "qwen3_5_text",
        "both": DELTA_NET | wrapper("qwen3_5", depth=1, num_heads=1, out_hidden_size=64),
    },
    "Granite 4": {"family": "granitemoehybrid", "both": MAMBA | HEADS_FILL_WIDTH},
    "OLMo 3": {"family": "olmo3", "both": WINDOWS | HEADS_FILL_WIDTH},
    "SmolLM3": {"family": "smollm3", "both": {"no_rope_layers": [1, 0]}},
}
HYBRIDS = "Qwen3.5", "Granite 4"
QUICK = "Qwen3-MoE", "Gemma 4", "Qwen3.5", "SmolLM3"  # one of each kind


def cases(names):
    return [
        pytest.param(n, marks=[pytest.mark.extended] * (n not in QUICK and not ON_GPU))
        for n in names
    ]


@pytest.mark.parametrize("name", cases(name for name in PAIRS if name not in HYBRIDS))
def test_kind(tmp_path, name):
    pair = made_up_pair(tmp_path, **PAIRS[name])
    options = [*MIXED[:4], {"base_prompt": "Once upon a time"}, {"base_prompt": "Long ago " * 40}]
    with engine(*pair, max_num_batched_tokens=40, max_num_seqs=8, expose_base=True) as llm:
        assert worst_error(llm, Oracle(*pair), options) < TOLERANCE
        weights = llm.apply_model(lambda model: [n for n, _ in model.named_parameters()])[0]
        assert not [name for name in weights if "vision" in name or "visual" in name]


@pytest.mark.parametrize("name", cases(HYBRIDS))
def test_each_tower_keeps_its_recurrent_state(tmp_path, name, monkeypatch):
    pair = made_up_pair(tmp_path, **PAIRS[name])
    oracle, limits = Oracle(*pair), {"max_num_batched_tokens": 40, "max_num_seqs": 4}
    limits |= {"max_model_len": 96}
    with engine(*pair, expose_base=True, **limits) as llm:
        prompt = {"prompt_token_ids": oracle.tokenizer.encode(STORY * 9)[:70]}
        # A tower that sat idle for the first two must not pass its unwritten state on.
        for case, is_cached in ({"gamma": 1.0}, 0), ({"base_only": True}, 0), ({}, 0), ({}, 1):
            before = counter(llm, "prefix_cache_hits")
            assert worst_error(llm, oracle, [case | {"max_tokens": 3}], [prompt]) < TOLERANCE
            assert (counter(llm, "prefix_cache_hits") > before) == is_cached

        def step_and_preempt():
            if next(steps) == 8:
                llm.reset_prefix_cache(reset_running_requests=True)
            return step()

        step, steps = llm.llm_engine.step, count()
        monkeypatch.setattr(llm.llm_engine, "step", step_and_preempt)
        long = [case | {"max_tokens": 12, "ignore_eos": True} for case in MIXED[:4]]
        prompts = [{"prompt_token_ids": [500 + i] * 24} for i in range(len(long))]
        assert worst_error(llm, oracle, long, prompts) < TOLERANCE
        assert counter(llm, "num_preemptions")
        with pytest.raises(Exception, match=r"base_prompt: .* recurrent layers"):
            llm.generate(STORY, request(base_prompt="Once"))
