"""What OpenAI's own client sends works while mixing, at the default gamma."""

import json

import openai
import pytest
from pydantic import BaseModel

from tests.server.api.pair import STORY


@pytest.fixture
def chat(client):
    def create(**fields):
        extra_body = fields.pop("extra_body", None)
        request = {"model": "pair", "messages": STORY, "max_tokens": 8, "seed": 1} | fields
        return client.chat.completions.create(**request, extra_body=extra_body)

    return create


def test_a_seed_gives_the_same_four_different_streamed_choices(chat):
    def choices():
        texts = [""] * 4
        for chunk in chat(n=4, stream=True):
            texts[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
        return texts

    first = choices()
    assert len(set(first)) == 4
    assert choices() == first


def test_a_stop_string_ends_the_text_before_it(chat):
    text = chat().choices[0].message.content
    stop = text[len(text) // 2 :][:4]
    [choice] = chat(stop=[stop]).choices
    assert (choice.message.content, choice.finish_reason) == (text[: text.index(stop)], "stop")


def test_usage_counts_each_token_once(chat, server):
    prompt_tokens = server.http.post("/tokenize", json={"model": "creative", "messages": STORY})
    *_, last = chat(n=2, max_tokens=3, stream=True, stream_options={"include_usage": True})
    assert last.usage.prompt_tokens == prompt_tokens.json()["count"]
    assert last.usage.completion_tokens == 6


def test_min_tokens_holds_off_the_end(chat):
    ends_at_once = {"logit_bias": {"2": 100}}
    assert chat(**ends_at_once).usage.completion_tokens == 1
    assert chat(**ends_at_once, extra_body={"min_tokens": 3}).usage.completion_tokens == 4


@pytest.mark.parametrize("penalty", ["presence_penalty", "frequency_penalty"])
def test_a_penalty_keeps_its_full_strength(chat, penalty):
    """The bias makes the first token certain, so both runs score the second in one context."""

    def log_odds(**fields):
        reply = chat(
            max_tokens=2,
            logprobs=True,
            top_logprobs=2,
            logit_bias={"504": 60},
            extra_body={"allowed_token_ids": [504, 260], "truncate": False},
            **fields,
        )
        favoured, other = reply.choices[0].logprobs.content[1].top_logprobs
        return favoured.logprob - other.logprob

    assert log_odds() - log_odds(**{penalty: 1.5}) == pytest.approx(1.5, abs=1e-3)


def test_top_logprobs_stay_valid_json_when_one_token_survives(chat):
    reply = chat(max_tokens=1, top_p=1e-6, logprobs=True, top_logprobs=20)
    first, *others = reply.choices[0].logprobs.content[0].top_logprobs
    assert first.logprob == pytest.approx(0, abs=1e-6)
    assert {other.logprob for other in others} <= {-9999}


def test_truncation_follows_a_mask_that_lies_outside_the_nucleus(chat):
    unlikely = [40000, 45000]
    reply = chat(max_tokens=3, extra_body={"allowed_token_ids": unlikely, "return_token_ids": True})
    assert len(reply.choices[0].token_ids) == 3
    assert set(reply.choices[0].token_ids) <= set(unlikely)


class Verdict(BaseModel):
    zyxq: bool


def test_a_json_schema_is_obeyed(client):
    reply = client.chat.completions.parse(
        model="pair", messages=STORY, response_format=Verdict, max_tokens=60, seed=1
    )
    assert isinstance(reply.choices[0].message.parsed, Verdict)


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_is_called(chat, stream):
    reply = chat(
        tools=[openai.pydantic_function_tool(Verdict)],
        tool_choice={"type": "function", "function": {"name": "Verdict"}},
        max_tokens=60,
        stream=stream,
    )
    parts = [chunk.choices[0].delta for chunk in reply] if stream else [reply.choices[0].message]
    calls = [call.function for part in parts for call in part.tool_calls or ()]
    assert calls[0].name == "Verdict"
    assert json.loads("".join(call.arguments or "" for call in calls)).keys() == {"zyxq"}


def test_echo_scores_the_prompt_with_the_instruct_model_at_any_gamma(client):
    def echo(model):
        request = {"prompt": "Once upon a time", "max_tokens": 1, "echo": True, "logprobs": 1}
        return client.completions.create(model=model, **request).choices[0]

    mixed, alone = echo("pair"), echo("pair:instruct")
    assert mixed.text.startswith("Once upon a time")
    scores = mixed.logprobs.token_logprobs[1:4]
    assert scores == pytest.approx(alone.logprobs.token_logprobs[1:4], abs=1e-3)
    assert max(scores) < 0


def test_responses_give_the_text_of_chat_streamed_or_not(client, chat):
    request = {"model": "creative", "input": STORY, "max_output_tokens": 8}
    reply = client.responses.create(**request, extra_body={"seed": 1})
    events = list(client.responses.create(**request, extra_body={"seed": 1}, stream=True))
    streamed = "".join(e.delta for e in events if e.type == "response.output_text.delta")
    assert reply.output_text == streamed == chat(model="creative").choices[0].message.content
    assert events[0].response.conformative == reply.conformative
    assert reply.model == events[-1].response.model == "creative"


def test_an_unknown_model_gets_404_with_the_names(chat):
    with pytest.raises(openai.NotFoundError, match="pair:instruct, creative"):
        chat(model="gpt-4")
