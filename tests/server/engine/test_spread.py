"""Spread against its oracle, on a tiny pair whose instruct adds reasoning tags."""

from uuid import uuid4

import numpy as np
import pytest

from conformative_server.engine.groups import Groups
from tests.server.engine.engines import chat, counter, engine, request
from tests.server.oracle import Oracle
from tests.server.spread_oracle import SpreadOracle
from tests.server.tiny import tiny_pair

THINK, END_THINK = 49152, 49153
KEEPER = 40061  # " keeper"
TOLERANCE = 2e-3
TOPIC = "A story of a lighthouse keeper, her AI and the tide"
SPREAD = {"spread": 1.0, "top_k": 40, "max_tokens": 12, "ignore_eos": True}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder, wider = tmp_path_factory.mktemp("pair"), {"vocab_size": 49280}
    return tiny_pair(folder, instruct=wider, added_tokens=["<think>", "</think>"])


@pytest.fixture(scope="module")
def oracle(pair):
    controls = (*range(17), THINK, END_THINK)
    return SpreadOracle(Oracle(*pair, control_ids=controls, spans={THINK: END_THINK}))


@pytest.fixture(scope="module")
def llm(pair):
    limits = {"max_num_batched_tokens": 160, "max_num_seqs": 16, "num_gpu_blocks_override": 14}
    with engine(*pair, expose_base=True, max_model_len=320, **limits) as llm:
        yield llm


def generate(llm, prompt, **fields):
    return llm.generate(prompt, request(**SPREAD | fields), use_tqdm=False)[0]


def finished(output):
    """What each choice leaves to its group. Nothing reads a reply's last token."""
    return [(output.prompt_token_ids, list(c.token_ids[:-1])) for c in output.outputs]


def error_after(earlier, oracle, output, **fields):
    prompt, params = output.prompt_token_ids, request(**SPREAD | fields)
    return oracle.worst_error(prompt, output.outputs[0], params, lambda t: earlier)


@pytest.mark.parametrize("n", [2, 9])
def test_a_requests_samples_steer_one_another_as_they_are_written(llm, oracle, n):
    output = generate(llm, "The lighthouse keeper", n=n)
    prompt, params = output.prompt_token_ids, request(**SPREAD)
    choice, *others = output.outputs

    def siblings_at(t):
        return [(prompt, list(other.token_ids[:t])) for other in others]

    assert oracle.worst_error(prompt, choice, params, siblings_at) < TOLERANCE
    assert oracle.oracle.worst_error(output, params) > 0.5


@pytest.mark.parametrize(
    ("opening", "fields"),
    [
        ("", {}),
        ("The lantern swung", {"spread": 0.4, "gamma": 1.0, "temperature": 0.7}),
        ("", {"mix_before_truncation": True, "control_tokens": "mix", "logit_bias": {0: 9.0}}),
        ("", {"base_prompt": TOPIC * 6}),
        ("", {"allowed_token_ids": [2, 28, 260]}),  # no words at all
        ("", {"allowed_token_ids": [3150, 6341, 14176], "max_tokens": 70}),  # echoes
        ("", {"allowed_token_ids": [28, 260, 274], "max_tokens": 40}),  # loops of ", the -ing"
        ("A story of a lighthouse", {"allowed_token_ids": [2, 28, 260, KEEPER]}),  # a copy
        ("Gulls circled", {}),  # the siblings' incipit
        ("Lanterns, barnacles and seaweed. " * 9, {}),  # one that leaves no freedom
        ("<think>", {}),
        ("<think>", {"mix_reasoning": True}),
        ("<think>", {"logit_bias": {THINK: 7.0, END_THINK: 8.0}, "max_tokens": 24}),
    ],
)
def test_a_group_remembers_its_earlier_replies(llm, oracle, opening, fields):
    group = uuid4().hex
    earlier = generate(llm, chat(llm, TOPIC) + "Gulls circled", n=3, group=group)
    output = generate(llm, chat(llm, TOPIC) + opening, seed=7, group=group, **fields)
    assert error_after(finished(earlier), oracle, output, **fields) < TOLERANCE


@pytest.mark.parametrize(
    ("asked", "is_chat", "held_back"),
    [
        ("A lighthouse", True, {" story", " Face", " AI", "User"}),
        ("A lighthouse and its AI's user", True, {" story", " Face"}),
        ("A lighthouse", False, {" story"}),
    ],
)
def test_replies_are_held_back_from_words_that_only_frame_the_prompt(
    llm, oracle, asked, is_chat, held_back
):
    words = {oracle.tokenizer.encode(w)[0]: w for w in (" story", " Face", " AI", "User", " face")}
    prompt, group = chat(llm, asked) if is_chat else asked, uuid4().hex
    earlier = generate(llm, prompt, n=3, group=group)
    fields = {"group": group, "allowed_token_ids": list(words)}
    output = generate(llm, prompt, **fields)
    assert error_after(finished(earlier), oracle, output, **fields) < TOLERANCE
    frame = oracle.frame(oracle.split(output.prompt_token_ids)[0])
    assert {words[token] for token in frame if token in words} == held_back


def test_the_role_that_opens_a_reply_is_not_part_of_it(llm):
    """Or all siblings would flee the word "assistant", and in the same direction."""
    fields = {"n": 2, "max_tokens": 1, "allowed_token_ids": [3150, 6341], "logprobs": 2}

    def log_odds(spread):
        [step] = generate(llm, chat(llm, "."), spread=spread, **fields).outputs[0].logprobs
        return step[3150].logprob - step[6341].logprob

    sharpening = 1 + 0.7 / 7  # all that is left of the steering, with no topic and no words yet
    assert log_odds(1.0) == pytest.approx(sharpening * log_odds(0.0), abs=TOLERANCE)


def test_the_steering_fades_to_nothing(llm, oracle):
    fields = {"group": "long", "allowed_token_ids": list(range(3000, 3040))}
    earlier = generate(llm, TOPIC, **fields)
    output = generate(llm, TOPIC, seed=1, max_tokens=262, **fields)
    assert error_after(finished(earlier), oracle, output, **fields) < TOLERANCE


def test_preemption_and_other_groups_change_nothing(llm, oracle):
    prompts, groups = [chat(llm, f"{i} {TOPIC}") for i in range(12)], [f"g{i}" for i in range(12)]

    def run(seed):
        params = [request(seed, **SPREAD | {"max_tokens": 30, "group": g}) for g in groups]
        return llm.generate(prompts, params, use_tqdm=False)

    earlier, before = run(0), counter(llm, "num_preemptions")
    outputs = run(1)
    assert counter(llm, "num_preemptions") > before
    for first, second in zip(earlier, outputs, strict=True):
        assert error_after(finished(first), oracle, second) < TOLERANCE


@pytest.mark.parametrize(
    ("salt", "fields"),
    [
        (None, {"group": None}),
        (None, {"group": "another"}),
        (None, {"spread": 0.0}),
        (None, {"temperature": 0}),
        (None, {"base_only": True}),
        ("another tenant's", {}),
    ],
)
def test_a_request_outside_the_group_is_left_alone(llm, oracle, salt, fields):
    generate(llm, TOPIC, n=3, group="ours")
    prompt = {"prompt": TOPIC} | ({"cache_salt": salt} if salt else {})
    output = generate(llm, prompt, **{"group": "ours"} | fields)
    assert oracle.oracle.worst_error(output, request(**SPREAD | fields)) < TOLERANCE


def test_requests_that_name_no_group_share_none(llm):
    first, second = (finished(generate(llm, TOPIC, n=3)) for _ in range(2))
    assert first == second


def test_the_oldest_reply_that_is_not_running_is_forgotten():
    groups = Groups(max_num_reqs=2, memory=1)
    assert groups.join(0, "running", "a")
    for name, group in ("oldest", "a"), ("kept", "a"), ("newest", "b"):
        assert groups.join(1, name, group)
    assert groups.siblings(np.array([0, 1]))[1].sum(1).tolist() == [1, 0]
    assert not groups.join(1, "kept", "a")
    assert groups.join(1, "oldest", "a")
