"""Checkpoints in other formats, and the context that fits beside them."""

from pathlib import Path

import pytest
from transformers import AutoConfig, AutoTokenizer

from tests.server.engine.engines import (
    MIXED,
    STORY,
    TOLERANCE,
    engine,
    made_up_pair,
    request,
    worst_error,
)
from tests.server.engine.formats import QUANTISABLE, as_fp8, tiny_mistral
from tests.server.oracle import Oracle, model


class MistralOracle(Oracle):
    def __post_init__(self):
        self.tokenizer = self.base_tokenizer = AutoTokenizer.from_pretrained(self.base)
        self.line_break = self.tokenizer.convert_tokens_to_ids("<0x0A>")
        self.control_ids = tuple(range(2, 751))  # The base reads <unk> and <s> as they are.


def test_mistrals_own_format_needs_no_flags(tmp_path):
    pair = tiny_mistral(tmp_path / "instruct", seed=1), tiny_mistral(tmp_path / "base", seed=2)
    for folder in pair:  # Once the oracle has read them, only Mistral's weights remain.
        model(folder)
        Path(folder, "model.safetensors").unlink()
    cases = [case | {"logit_bias": dict.fromkeys([0, 1, 5], -100)} for case in MIXED]
    with engine(*pair) as llm:
        prompt = llm.get_tokenizer().apply_chat_template([{"role": "user", "content": STORY}])
        assert worst_error(llm, MistralOracle(*pair), cases, [prompt] * len(cases)) < TOLERANCE


def test_fp8_checkpoints_that_list_their_layers(tmp_path):
    from vllm.platforms import current_platform

    if not (current_platform.is_cuda() and current_platform.has_device_capability(89)):
        pytest.skip("needs a GPU that multiplies in FP8")
    instruct, base = made_up_pair(tmp_path, both=QUANTISABLE)
    pair = (
        as_fp8(instruct, tmp_path / "instruct-fp8", ["lm_head", "model.layers.0.mlp.down_proj"]),
        as_fp8(base, tmp_path / "base-fp8", ["lm_head", "model.layers.1.self_attn.o_proj"]),
    )
    # Rounded activations move the edge of a nucleus too far, so nothing is truncated.
    cases = [{"gamma": gamma, "truncate": False} for gamma in (0.0, 0.5, 1.0)]
    with engine(*pair, dtype="bfloat16") as llm:
        assert worst_error(llm, Oracle(instruct, base), cases) < 0.5
        assert worst_error(llm, Oracle(base, instruct), cases) > 1


def test_the_default_context_is_what_memory_and_both_models_allow(tmp_path):
    pair = made_up_pair(tmp_path, base={"max_position_embeddings": 400})
    with engine(*pair) as llm:
        assert llm.model_config.max_model_len == 400

    shape = AutoConfig.from_pretrained(pair[0])
    values = shape.num_hidden_layers * shape.num_key_value_heads * shape.head_dim
    scarce = {"kv_cache_memory_bytes": 256 * values * 16}  # Two towers' keys and values, in float32
    with engine(*pair, **scarce) as llm:
        limit = llm.model_config.max_model_len
        assert 200 < limit <= 256
        params = request(max_tokens=None, ignore_eos=True)
        (output,) = llm.generate([[100] * (limit - 4)], params, use_tqdm=False)
        assert len(output.outputs[0].token_ids) == 4
        assert Oracle(*pair).worst_error(output, params) < TOLERANCE
    with pytest.raises(ValueError, match="KV cache"), engine(*pair, max_model_len=400, **scarce):
        pass
