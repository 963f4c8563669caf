"""Tiny random pairs of real architectures, against the oracle."""

import json
from pathlib import Path

import pytest
import torch

from conformative import UserError
from tests.server.engine.engines import (
    MIXED,
    PADDED,
    SMALL,
    STORY,
    TOLERANCE,
    cpu_only,
    engine,
    made_up_pair,
    request,
    worst_error,
)
from tests.server.oracle import Oracle, model
from tests.server.tiny import HEADS_FILL_WIDTH, SHAPE, write_model

LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500_000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
NGRAMS = {"method": "ngram", "num_speculative_tokens": 2}
SOFT_CAPS = {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 8.0}

PAIRS = {
    "Gemma 2": {
        "family": "gemma2",
        "both": {"head_dim": 128, "query_pre_attn_scalar": 20, "sliding_window": 16, **SOFT_CAPS},
        "base": {"final_logit_softcapping": 6.0, "sliding_window": 8},
    },
    "Llama 3.1": {"family": "llama", "both": {"rope_parameters": LLAMA_3_ROPE}},
    "Mistral v0.3": {
        "family": "mistral",
        "instruct": {"sliding_window": 16},
        "base": {"sliding_window": None},
    },
    "OLMo": {"family": "olmo", "both": HEADS_FILL_WIDTH, "base": {"clip_qkv": 1.5}},
    "OLMo 2": {"family": "olmo2", "both": HEADS_FILL_WIDTH},
    "Qwen2.5": {
        "family": "qwen2",
        "both": HEADS_FILL_WIDTH,
        "instruct": {"vocab_size": PADDED, "tie_word_embeddings": True},
        "base": {"max_position_embeddings": 1024},
    },
    "Qwen3": {"family": "qwen3", "both": {"head_dim": 80}},
    "smaller base": {
        "instruct": {"hidden_size": 120, "num_attention_heads": 15, "num_key_value_heads": 5},
        "base": {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 1},
    },
}


@pytest.mark.parametrize("name", PAIRS)
def test_family(tmp_path, name):
    pair = made_up_pair(tmp_path, **PAIRS[name])
    cases = [*MIXED[:4], {"base_prompt": "Once upon a time"}, {"base_prompt": "Long ago " * 40}]
    with engine(*pair, max_num_batched_tokens=40, max_num_seqs=8, expose_base=True) as llm:
        assert worst_error(llm, Oracle(*pair), cases) < TOLERANCE


def test_llama_through_transformers_as_on_a_gpu(tmp_path):
    pair = made_up_pair(tmp_path, **PAIRS["Llama 3.1"])
    with engine(*pair, model_impl="transformers") as llm:
        assert worst_error(llm, Oracle(*pair), MIXED[:4]) < TOLERANCE


def test_another_model_is_left_alone(tmp_path):
    from vllm import LLM

    instruct, _ = made_up_pair(tmp_path)
    llm = LLM(instruct, **SMALL)
    try:
        params = request(gamma="not ours to check", repetition_penalty=1e-13)
        assert llm.generate(STORY, params, use_tqdm=False)[0].outputs[0].token_ids
        (output,) = llm.generate(STORY, request(top_p=1.0), use_tqdm=False)
    finally:
        llm.llm_engine.engine_core.shutdown()
    alone = request(gamma=1.0, truncate=False)
    assert Oracle(instruct, instruct).worst_error(output, alone) < TOLERANCE


def test_a_checkpoints_sampling_defaults_do_not_apply(tmp_path):
    instruct, base = made_up_pair(tmp_path)
    shipped = {"do_sample": True, "top_k": 20, "temperature": 0.7, "eos_token_id": [2, 9]}
    Path(instruct, "generation_config.json").write_text(json.dumps(shipped))
    with engine(instruct, base) as llm:
        defaults = llm.get_default_sampling_params()
        assert (defaults.top_k, defaults.temperature) == (0, 1)
        (output,) = llm.generate("Hi", request(allowed_token_ids=[9]), use_tqdm=False)
        assert output.outputs[0].finish_reason == "stop"


def test_the_operator_can_name_reasoning_markers_that_no_parser_knows(tmp_path):
    pair = made_up_pair(tmp_path)
    tags = {"reasoning_start_str": "<plan>", "reasoning_end_str": "</plan>"}
    with engine(*pair, reasoning_config=tags) as llm:
        oracle = Oracle(*pair, text_spans={"<plan>": "</plan>"})
        assert worst_error(llm, oracle, [{"gamma": 0.0}] * 2, ["<plan>So", "So"]) < TOLERANCE


def test_the_users_overrides_reach_the_instruct_tower_alone(tmp_path):
    pair = made_up_pair(tmp_path / "served")
    expected = made_up_pair(tmp_path / "expected", instruct={"rms_norm_eps": 0.1})
    with engine(*pair, hf_overrides={"rms_norm_eps": 0.1}) as llm:
        assert worst_error(llm, Oracle(*expected), MIXED[:2]) < TOLERANCE


def test_a_head_in_the_checkpoint_wins_over_a_tied_configuration(tmp_path):
    pair = made_up_pair(tmp_path)
    oracle = Oracle(*pair)
    for folder in pair:
        model(folder)
        config = Path(folder, "config.json")
        config.write_text(
            json.dumps(json.loads(config.read_text()) | {"tie_word_embeddings": True})
        )
    with engine(*pair) as llm:
        assert worst_error(llm, oracle, MIXED[:2]) < TOLERANCE


def test_lora_adapts_the_instruct_tower_alone(tmp_path):
    from peft import LoraConfig, get_peft_model
    from vllm.lora.request import LoRARequest

    pair, folder = made_up_pair(tmp_path), str(tmp_path / "adapter")
    torch.manual_seed(0)
    config = LoraConfig(r=8, lora_alpha=32, target_modules="all-linear", init_lora_weights=False)
    adapted = get_peft_model(model.__wrapped__(pair[0]), config)
    adapted.save_pretrained(folder)
    with engine(*pair, enable_lora=True, max_lora_rank=8) as llm:
        lora = {"lora_request": LoRARequest("mine", 1, folder)}
        assert worst_error(llm, Oracle(*pair, adapted=adapted), MIXED[:3], **lora) < TOLERANCE
        assert worst_error(llm, Oracle(*pair), MIXED[:1], **lora) > 0.1
        assert worst_error(llm, Oracle(*pair), MIXED[:1]) < TOLERANCE


@cpu_only
def test_an_int8_base_is_near_the_exact_one_and_spares_the_instruct(tmp_path):
    from conformative_server.cpu.tile import HAS_INT8

    if not HAS_INT8:
        pytest.skip("this CPU has no AVX-512 VNNI")
    pair = made_up_pair(tmp_path)
    with engine(*pair, base_quantization="int8") as llm:
        assert worst_error(llm, Oracle(*pair), [{"gamma": 1.0}]) < TOLERANCE
        assert TOLERANCE < worst_error(llm, Oracle(*pair), [{}]) < 0.5


@pytest.mark.extended
def test_compiled_cold_warm_and_with_another_base(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    for base in {}, {}, {"rms_norm_eps": 0.1}:
        pair = made_up_pair(tmp_path, both={"num_hidden_layers": 1}, base=base)
        model.cache_clear()
        compiled = {"enforce_eager": False, "compilation_config": {"mode": 3}}
        with engine(*pair, model_impl="transformers", **compiled) as llm:
            assert worst_error(llm, Oracle(*pair)) < TOLERANCE
        assert list((tmp_path / "cache").glob("torch_compile_cache/**/*"))


@pytest.mark.parametrize(
    ("base", "message"),
    [
        ({"family": "mixtral"}, "MixtralForCausalLM has experts, and the instruct model has none"),
        ({"family": "mamba"}, "MambaForCausalLM has layers of another kind"),
    ],
)
def test_an_architecture_that_we_cannot_serve_is_refused(tmp_path, base, message):
    instruct, _ = made_up_pair(tmp_path)
    other = write_model(
        tmp_path / "other",
        **base,
        tokenizer=Oracle(instruct, instruct).tokenizer,
        seed=0,
        stop_id=0,
    )
    with pytest.raises(UserError, match=message), engine(instruct, other):
        pass


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"speculative_config": NGRAMS | {"rejection_sample_method": "block"}},
            "rejection sampler",
        ),
        ({"enable_prompt_embeds": True}, "--enable-prompt-embeds"),
        ({"load_format": "tensorizer"}, "--load-format tensorizer"),
        ({"max_model_len": SHAPE["max_position_embeddings"]}, "beyond the 256 tokens"),
    ],
)
def test_a_feature_that_we_cannot_serve_is_refused(tmp_path, settings, message):
    pair = made_up_pair(tmp_path, base={"max_position_embeddings": 256})
    with pytest.raises(UserError, match=message), engine(*pair, **settings):
        pass
