"""A request whose scores leave nothing to draw fails alone, and extreme settings draw a token."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.server.engine.engines import (
    MIXED,
    TOLERANCE,
    chat,
    engine,
    made_up_pair,
    request,
    worst_error,
)
from tests.server.oracle import Oracle, logits, model

# Reading one of these tokens fills that tower's activations, and its KV blocks, with NaN.
POISON = {"instruct": 2001, "base": 2002}
NUM_BLOCKS = 16
TRUNCATIONS = [
    {},
    {"top_k": 5},
    {"min_p": 0.1},
    {"typical_p": 0.5},
    {"mix_before_truncation": True},
]


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    pair = made_up_pair(tmp_path_factory.mktemp("pair"))
    for folder, token in zip(pair, POISON.values(), strict=True):
        weights = load_file(f"{folder}/model.safetensors")
        weights["model.embed_tokens.weight"][token] = torch.nan
        weights["lm_head.weight"][[*POISON.values()]] = 0  # too unlikely to be drawn by chance
        save_file(weights, f"{folder}/model.safetensors")
    return pair


@pytest.fixture(scope="module")
def llm(pair):
    limits = {"max_num_batched_tokens": 48, "max_num_seqs": 8, "max_model_len": 128}
    with engine(*pair, num_gpu_blocks_override=NUM_BLOCKS, block_size=32, **limits) as llm:
        yield llm


def beside_others(llm, pair, prompt, **case):
    """The output of a request in the midst of others, which must be right."""
    params = [request(seed, **case) for seed, case in enumerate([*MIXED[:2], case, *MIXED[2:4]])]
    outputs = llm.generate([chat(llm)] * 2 + [prompt] + [chat(llm)] * 2, params, use_tqdm=False)
    output, _ = outputs.pop(2), params.pop(2)
    assert max(map(Oracle(*pair).worst_error, outputs, params)) < TOLERANCE
    return output


def assert_failed(output):
    (choice,) = output.outputs
    assert (choice.finish_reason, list(choice.token_ids)) == ("error", [])


@pytest.mark.parametrize("truncation", TRUNCATIONS, ids=str)
@pytest.mark.parametrize("tower", POISON)
def test_a_tower_that_gives_nan(llm, pair, tower, truncation):
    prompt = {"prompt_token_ids": [500, POISON[tower], *range(600, 660)]}
    assert_failed(beside_others(llm, pair, prompt, **truncation))


def test_a_request_that_does_not_mix_takes_no_nan_from_the_base(llm, pair):
    prompt = [500, POISON["base"]]
    output = beside_others(llm, pair, {"prompt_token_ids": prompt}, temperature=0)
    reply = list(output.outputs[0].token_ids)
    assert len(reply) == 8
    assert reply == logits(model(pair[0]), prompt, reply).argmax(-1).tolist()


def test_blocks_that_held_nan_harm_no_later_request(llm, pair):
    prompts = [{"prompt_token_ids": [i, *[*POISON.values()] * 60]} for i in range(NUM_BLOCKS)]
    llm.generate(prompts, request(max_tokens=1), use_tqdm=False)
    assert worst_error(llm, Oracle(*pair)) < TOLERANCE


def test_an_infinite_score(llm, pair):
    case = {"logit_bias": {500: 1e39}, "top_k": 5}
    assert_failed(beside_others(llm, pair, chat(llm), **case))


@pytest.mark.parametrize(
    "sampling", [{}, {"top_k": 5}, {"gamma": 1.0}, {"temperature": 0}], ids=str
)
def test_masks_that_leave_no_token(llm, pair, sampling):
    from vllm.sampling_params import StructuredOutputsParams

    json_object = StructuredOutputsParams(json_object=True)
    for masks in (
        {"allowed_token_ids": [2], "min_tokens": 3},
        {"allowed_token_ids": [504], "structured_outputs": json_object},
    ):
        assert_failed(beside_others(llm, pair, chat(llm), **masks | sampling))


@pytest.mark.parametrize("name", ["top_p", "typical_p"])
def test_a_mass_that_float32_rounds_to_zero_keeps_one_token(llm, pair, name):
    output = beside_others(llm, pair, chat(llm), **{name: 1e-46})
    assert len(output.outputs[0].token_ids) == 8
    assert Oracle(*pair).worst_error(output, request(**{name: 1e-9}), edge=1e-10) < TOLERANCE


def test_a_penalty_is_served_as_far_as_float32_reaches(llm, pair):
    for penalty in 1e-12, 1e12:
        output = beside_others(llm, pair, chat(llm), repetition_penalty=penalty, top_k=5)
        assert output.outputs[0].finish_reason in ("stop", "length")
    for penalty in 1e-46, 1e-38, 1e39:
        with pytest.raises(Exception, match="repetition_penalty: must be from"):
            llm.generate("Hi", request(repetition_penalty=penalty, top_k=5))
