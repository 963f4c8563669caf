"""What `spread` compares, and `spread` with no server and no base."""

import pytest

from conformative_server.decoding.choice import OPENING
from tests.server.engine.engines import (
    PADDED,
    STORY,
    TOLERANCE,
    WORDS,
    engine,
    made_up_pair,
    request,
    worst_error,
)
from tests.server.oracle import Oracle

THINK, END_THINK = WORDS, WORDS + 1


@pytest.fixture(scope="module")
def instruct(tmp_path_factory):
    folder, tags = tmp_path_factory.mktemp("pair"), ["<think>", "</think>"]
    return made_up_pair(folder, instruct={"vocab_size": PADDED}, added_tokens=tags)[0]


@pytest.fixture(scope="module")
def llm(instruct):
    with engine(instruct, "none") as llm:
        yield llm


@pytest.fixture(scope="module")
def oracle(instruct):
    return Oracle(instruct, instruct, control_ids=(*range(17), THINK, END_THINK))


def test_with_no_base_one_model_is_loaded_and_mixing_is_refused(llm, oracle):
    assert llm.apply_model(lambda model: [name for name, _ in model.named_children()]) == [
        ["instruct"]
    ]
    assert worst_error(llm, oracle, [{"gamma": 1, "typical_p": 0.5}]) < TOLERANCE
    with pytest.raises(Exception, match="gamma: this server has no base"):
        llm.generate(STORY, request(gamma=0.5))


class TestOffline:
    def test_it_keeps_ordinary_samples_that_differ(self, llm, oracle):
        three = {"allowed_token_ids": [500, 600, 700], "temperature": 2.0, "max_tokens": 1}
        repeats = []
        for spread in 0, 1:
            params = [
                request(9 * i, n=2, spread=spread, truncate=False, **three) for i in range(16)
            ]
            outputs = llm.generate([STORY] * len(params), params, use_tqdm=False)
            repeats.append(sum(len({sample.text for sample in o.outputs}) == 1 for o in outputs))
        assert repeats[0] > repeats[1] == 0
        assert [sample.index for sample in outputs[0].outputs] == [0, 1]
        assert oracle.worst_error(outputs[0], params[0]) < TOLERANCE

    def test_chat_takes_it_too(self, llm):
        params = request(n=2, spread=1, logprobs=None)
        (output,) = llm.chat([{"role": "user", "content": STORY}], params, use_tqdm=False)
        assert [sample.logprobs for sample in output.outputs] == [None, None]

    def test_a_route_that_would_ignore_it_refuses_it(self, llm):
        with pytest.raises(Exception, match="spread: needs a server"):
            llm.llm_engine.add_request("id", STORY, request(n=2, spread=1))


@pytest.mark.parametrize("opened_by_the_prompt", [False, True])
def test_an_opening_starts_after_the_reasoning(llm, opened_by_the_prompt):
    from vllm import CompletionOutput
    from vllm.logprobs import Logprob

    from conformative_server.engine.search import Opening

    def part(ids):
        return CompletionOutput(0, "", ids, None, [{i: Logprob(-1.0)} for i in ids])

    prompt, start = ([THINK], []) if opened_by_the_prompt else ([], [THINK])
    vocabulary = llm.model_config.towers.vocabulary
    opening = Opening(vocabulary, vocabulary.spans.after([500, *prompt]))
    assert not opening.read(part([*start, *[600] * 2 * OPENING, END_THINK, 700])).is_whole
    assert opening.read(part([800] * OPENING)).is_whole
    assert (opening.token_ids, opening.logprob) == ([700, *[800] * (OPENING - 1)], -OPENING)


def test_the_request_is_the_users_last_message_alone(llm):
    from conformative_server.engine.plan import Plan
    from conformative_server.engine.search import Search

    def request_in(text):
        params, config = request(spread=1), llm.model_config
        prompt = {"type": "token", "prompt_token_ids": config.towers.tokenizer.encode(text)}
        return Search(params, Plan.of(params, config.towers), config, prompt).request()

    turns = ("system", "Be brief."), ("user", "A joke?"), ("assistant", "No."), ("user", "Please!")
    chat = llm.get_tokenizer().apply_chat_template(
        [{"role": role, "content": text} for role, text in turns],
        add_generation_prompt=True,
        tokenize=False,
    )
    assert request_in(chat) == "Please!"
    assert request_in("Once upon a time") == "Once upon a time"
    assert request_in("7" * 400) == "7" * 2 * OPENING
