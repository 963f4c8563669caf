"""Anthropic's own client against `/v1/messages`."""

import anthropic
import pytest

from tests.server.api.pair import KEY, STORY

REQUEST = {"model": "pair", "messages": STORY, "max_tokens": 6}


@pytest.fixture(scope="module")
def messages(server):
    with anthropic.Anthropic(base_url=server.url, api_key=KEY, max_retries=0) as client:
        yield client.messages


def test_a_wrong_key_is_refused(server):
    client = anthropic.Anthropic(base_url=server.url, api_key="wrong")
    with client, pytest.raises(anthropic.AuthenticationError):
        client.messages.create(**REQUEST)


@pytest.mark.parametrize(
    "fields",
    [
        {"seed": 1, "gamma": 0.2},
        {"seed": 1, "min_p": 0.9},
        {"seed": 1, "logit_bias": {"504": 30}, "repetition_penalty": 1.5},
    ],
)
def test_it_samples_as_chat_does_streamed_or_not(messages, client, fields):
    chat = client.chat.completions.create(**REQUEST, extra_body=fields)
    whole = messages.create(**REQUEST, extra_body=fields)
    with messages.stream(**REQUEST, extra_body=fields) as stream:
        first, streamed = next(stream), stream.get_final_message()
    assert whole.content[0].text == streamed.content[0].text == chat.choices[0].message.content
    assert whole.conformative == first.conformative == chat.conformative
    assert whole.usage.input_tokens == chat.usage.prompt_tokens


@pytest.mark.parametrize("stream", [False, True])
def test_what_cannot_be_honoured_is_refused(messages, stream):
    for field, value in [
        ("n", 2),
        ("logprobs", True),
        ("stop", ["a"]),
        ("response_format", {"type": "json_object"}),
        ("use_beam_search", True),
        ("seed", "one"),
        ("min_p", -1),
        ("logit_bias", {"99999": 1}),
    ]:
        with pytest.raises(anthropic.BadRequestError, match=rf"\b{field}\b"):
            messages.create(**REQUEST, stream=stream, extra_body={field: value})


def test_a_field_at_its_default_is_no_reason_to_refuse(messages):
    assert messages.create(**REQUEST, extra_body={"n": 1, "logprobs": False, "stop": []}).content
