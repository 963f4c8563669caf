"""Every option against the oracle, on one tiny pair whose instruct adds reasoning tags."""

from collections import Counter

import pytest
import torch
from scipy.stats import chisquare

from tests.server.engine.engines import (
    MIXED,
    PADDED,
    STORY,
    TOLERANCE,
    WORDS,
    chat,
    counter,
    engine,
    made_up_pair,
    request,
    runner,
    worst_error,
)
from tests.server.oracle import Oracle

THINK, END_THINK, SIZE = WORDS, WORDS + 1, WORDS + 2
LIMIT = 256

OPTIONS = [
    {"top_k": 5},
    {"min_p": 0.2},
    {"typical_p": 0.6},
    {"min_p": 0.01, "top_k": 200, "top_p": 0.9, "typical_p": 0.8, "temperature": 1.2},
    {"truncate": False},
    {"mix_before_truncation": True},
    {"mix_before_truncation": True, "min_p": 0.1, "control_tokens": "mix"},
    {"repetition_penalty": 1.5, "frequency_penalty": 1.0, "allowed_token_ids": [40, 41, 42, 198]},
    {"presence_penalty": -2.0, "logit_bias": {500: 14.0}, "gamma": 0.0},
    {"logit_bias": {2: 30.0}, "min_tokens": 4},
    {"logit_bias": {2: 9.0, 1: 9.0}, "ignore_eos": True},
    {"logit_bias": {2: 9.0, 1: 9.0}, "ignore_eos": True, "control_tokens": "mix"},
    {"allowed_token_ids": [1, 3, 4], "gamma": 0.0},
    {"xtc_probability": 1.0, "xtc_threshold": 0.05, "top_k": 5},
    {"xtc_probability": 0.5, "min_p": 0.2, "gamma": 1.0},
    {"xtc_probability": 1.0, "top_k": 3, "logit_bias": {2: 9.0}, "ignore_eos": True},
    {"base_only": True},
    {"base_only": True, "temperature": 0},
    {"n": 3},
]


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return made_up_pair(
        tmp_path_factory.mktemp("pair"),
        instruct={"vocab_size": PADDED},
        base={"vocab_size": WORDS + 64, "max_position_embeddings": LIMIT},
        added_tokens=["<think>", "</think>"],
    )


@pytest.fixture(scope="module")
def oracle(pair):
    return Oracle(*pair, control_ids=(*range(17), THINK, END_THINK), spans={THINK: END_THINK})


@pytest.fixture(scope="module")
def llm(pair):
    limits = {"max_num_batched_tokens": 48, "max_num_seqs": 16, "num_gpu_blocks_override": 14}
    with engine(*pair, expose_base=True, **limits) as llm:
        yield llm


def generate(llm, prompt=None, **fields):
    return llm.generate(prompt or chat(llm), request(**fields), use_tqdm=False)[0]


@pytest.mark.parametrize("case", OPTIONS, ids=str)
def test_option_alone(llm, oracle, case):
    assert worst_error(llm, oracle, [case]) < TOLERANCE


def test_no_request_inherits_from_its_slot_or_its_neighbours(llm, oracle):
    cases = [case | {"max_tokens": 5 + i % 4} for i, case in enumerate(OPTIONS + MIXED)]
    assert worst_error(llm, oracle, cases) < TOLERANCE


def test_fifty_requests_in_a_tiny_cache(llm, oracle):
    before = counter(llm, "num_preemptions")
    params = [request(i, **MIXED[i % 6], max_tokens=24, top_k=20) for i in range(50)]
    outputs = llm.generate([f"{i} {STORY}" for i in range(50)], params, use_tqdm=False)
    assert counter(llm, "num_preemptions") > before
    assert max(map(oracle.worst_error, outputs[::5], params[::5])) < TOLERANCE


def test_requests_that_read_differently_share_no_blocks(llm, oracle):
    prompts = [chat(llm, f"Again. {STORY}")]
    for case in {"gamma": 1.0}, {"base_only": True}, {}, {"base_context": "same"}, {}:
        assert worst_error(llm, oracle, [case], prompts) < TOLERANCE


def test_our_cache_salts_are_ones_that_vllm_accepts(llm):
    from vllm.entrypoints.generate.base.protocol import validate_cache_salt

    prompt = {"type": "token", "prompt_token_ids": [500], "cache_salt": "x" * 128}
    for case in {}, {"base_only": True}, {"base_prompt": "me@home/" * 20}:
        admitted = llm.llm_engine.input_processor.process_inputs(
            "id", prompt, request(**case), supported_tasks=("generate",)
        )
        assert admitted.cache_salt != prompt["cache_salt"]
        validate_cache_salt(admitted.cache_salt)


def test_a_seed_whose_samples_would_count_past_64_bits_is_refused(llm):
    assert generate(llm, seed=2**63 - 1).outputs[0].token_ids
    for seed, n in (2**63 - 1, 2), (2**63, 1), (-(2**63) - 1, 1):
        with pytest.raises(Exception, match="seed: "):
            generate(llm, seed=seed, n=n)


def test_sampling_in_chunks_changes_nothing(llm, monkeypatch):
    from conformative_server.engine import sampler

    cases = [*OPTIONS[:8], {"logprobs": 3}, {"logprobs": None}, {"xtc_probability": 0.5, "n": 2}]

    def sample():
        llm.reset_prefix_cache()
        params = [request(seed, max_tokens=4, **case) for seed, case in enumerate(cases)]
        outputs = llm.generate(["Once"] * len(cases), params, use_tqdm=False)
        return [(c.token_ids, c.logprobs) for output in outputs for c in output.outputs]

    whole = sample()
    monkeypatch.setattr(sampler, "CHUNK_SCORES", 5 * SIZE)
    assert sample() == whole


def test_a_second_turn_hits_the_cache(llm):
    first = generate(llm, chat(llm, f"Turns. {STORY}"), max_tokens=40, ignore_eos=True)
    history = [*first.prompt_token_ids, *first.outputs[0].token_ids]
    second = generate(llm, {"prompt_token_ids": [*history, 2, 198, 1, 500]})
    assert second.num_cached_tokens == (len(history) - 1) // 32 * 32


@pytest.mark.parametrize("mix_reasoning", [False, True])
def test_reasoning_is_mixed_only_when_asked(llm, oracle, mix_reasoning):
    case = {"mix_reasoning": mix_reasoning, "max_tokens": 16, "gamma": 0.0}
    cases = [case, case | {"logit_bias": {THINK: 10.0, END_THINK: 10.0}}]
    assert worst_error(llm, oracle, cases, [chat(llm) + "<think>", chat(llm)]) < TOLERANCE
    assert {THINK, END_THINK} <= set(generate(llm, seed=1, **cases[1]).outputs[0].token_ids)


def test_padding_ids_are_never_sampled(llm):
    output = generate(llm, allowed_token_ids=[700], logit_bias={SIZE + 5: 100.0})
    assert set(output.outputs[0].token_ids) == {700}
    output = generate(llm, logit_bias={SIZE + 5: 100.0})
    assert max(output.outputs[0].token_ids) < SIZE


def test_only_the_base_alone_stops_at_the_bases_end_of_text(llm):
    case = {"allowed_token_ids": [0], "max_tokens": 3}
    assert generate(llm, **case).outputs[0].finish_reason == "length"
    assert generate(llm, **case, base_only=True).outputs[0].finish_reason == "stop"
    assert generate(llm, allowed_token_ids=[2]).outputs[0].finish_reason == "stop"


def test_the_context_limit_is_the_smaller_of_the_two(llm):
    with pytest.raises(Exception, match=str(LIMIT)):
        generate(llm, {"prompt_token_ids": [500] * (LIMIT + 1)})


def test_tokens_are_drawn_from_the_reported_distribution(llm, oracle):
    prompt, draws = {"prompt_token_ids": [500, 600]}, 1500
    params = request(n=draws, max_tokens=1, top_k=8, gamma=0.7, logprobs=None)
    (output,) = llm.generate(prompt, params, use_tqdm=False)
    counts = Counter(choice.token_ids[0] for choice in output.outputs)

    def p_value(params):
        expected = oracle.distributions([500, 600], [0], params)[0].exp()
        valid = expected.nonzero()[:, 0].tolist()
        assert set(counts) <= set(valid)
        return chisquare([counts[i] for i in valid], (draws * expected[valid]).tolist()).pvalue

    assert p_value(params) > 0.01
    assert p_value(request(top_k=8, gamma=0.9)) < 1e-3


@pytest.mark.parametrize("fault", ["no mixing", "weights swapped", "control tokens mixed"])
def test_a_broken_mix_is_caught(llm, oracle, monkeypatch, fault):
    def broken(scores, instruct, base, num_shared, weight, control_ids, keep):
        weight = {"no mixing": 0 * weight, "weights swapped": 1 - weight}.get(fault, weight)
        keep = torch.zeros_like(keep) if fault == "control tokens mixed" else keep
        sound(scores, instruct, base, num_shared, weight, control_ids, keep)

    sound = runner(llm).sampler.mix_base_
    monkeypatch.setattr(runner(llm).sampler, "mix_base_", broken)
    case = {"gamma": 0.3, "logit_bias": {1: 9.0}}
    assert worst_error(llm, oracle, [case]) > 100 * TOLERANCE


class TestBasePrompt:
    CASES = (
        {"base_prompt": "Once"},
        {"base_prompt": STORY * 5, "repetition_penalty": 1.4, "min_tokens": 3},
        {"base_prompt": STORY * 5 + "!"},
        {"base_prompt": "Twice"},
        {},
    )

    def test_exact_when_chunked_preempted_and_cached(self, llm, oracle):
        cases = [case | {"max_tokens": 30, "top_k": 20} for case in self.CASES]
        before = counter(llm, "num_preemptions")
        assert worst_error(llm, oracle, cases) < TOLERANCE
        assert counter(llm, "num_preemptions") > before
        for case in self.CASES:
            generate(llm, **case)
            before = counter(llm, "prefix_cache_hits")
            assert worst_error(llm, oracle, [case]) < TOLERANCE
            assert counter(llm, "prefix_cache_hits") > before
            assert worst_error(llm, oracle, [case], [chat(llm) + "It was"]) < TOLERANCE

    def test_a_base_prompt_leaves_no_trace_in_the_reply(self, llm):
        generate(llm, base_prompt=STORY * 5)
        output = generate(llm, base_prompt=STORY * 5)
        assert output.prompt_token_ids == generate(llm).prompt_token_ids
        assert output.num_cached_tokens <= len(output.prompt_token_ids)

    def test_one_that_leaves_no_room_is_refused(self, llm):
        with pytest.raises(Exception, match=f"base_prompt.*{LIMIT}"):
            generate(llm, base_prompt=STORY * 20)
        output = generate(llm, base_prompt=" a" * (LIMIT - 5), max_tokens=None, ignore_eos=True)
        assert len(output.outputs[0].token_ids) == 5


def test_a_step_that_does_not_need_the_base_does_not_run_it(llm, monkeypatch):
    (base,) = llm.apply_model(lambda model: model.base)
    monkeypatch.setattr(base, "forward", None)
    monkeypatch.setattr(base, "compute_logits", None)
    for case in {"gamma": 1.0}, {"temperature": 0}:
        assert len(generate(llm, ignore_eos=True, **case).outputs[0].token_ids) == 8
