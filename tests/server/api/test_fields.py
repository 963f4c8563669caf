"""Other servers' fields are served and reported, and a bad field is named."""

import pytest
from vllm.entrypoints.anthropic.protocol import AnthropicMessagesRequest
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest

from conformative.options import OptionError
from conformative_server.api.fields import options_in
from tests.server.api.pair import ROUTES

# The nearest to our options of what SillyTavern, chat-ui, Open WebUI and the clients of TGI,
# llama.cpp and Ollama send, and a few that are nearer still.
FOREIGN = [
    "typical",
    "typ_p",
    "tfs_z",
    "top_a",
    "truncation_length",
    "truncate_prompt",
    "negative_prompt",
    "cache_prompt",
    "custom_token_bans",
    "reasoning_tags",
    "reasoning_format",
    "stream_response",
    "num_thread",
    "grammar",
    "n_probs",
    "min_keep",
    "num_ctx",
    "skew",
    "typicalP",
    "truncated",
    "use_context",
    "system_prompt",
    "group_id",
    "thread",
    "speed",
]


def test_no_field_of_vllms_or_of_other_servers_is_taken_for_a_slip():
    schemas = ChatCompletionRequest, CompletionRequest, ResponsesRequest, AnthropicMessagesRequest
    for field in *FOREIGN, *(field for schema in schemas for field in schema.model_fields):
        assert options_in({field: {}}) == {}


@pytest.mark.parametrize(
    ("body", "meant"),
    [
        ({"gama": 0.3}, "gamma"),
        ({"gammma": 0.3}, "gamma"),
        ({"GAMMA": 0.3}, "gamma"),
        ({"spraed": 1}, "spread"),
        ({"base_promt": "Once"}, "base_prompt"),
        ({"mixBeforeTruncation": True}, "mix_before_truncation"),
        ({"vllm_xargs": {"typical": 0.5}}, "typical_p"),
    ],
)
def test_a_slip_is_refused(body, meant):
    with pytest.raises(OptionError, match=f"Did you mean {meant}"):
        options_in(body)


@pytest.mark.parametrize("path", ROUTES)
def test_replies_list_exactly_the_fields_that_had_no_effect(server, path):
    def settings(**fields):
        return server.http.post(path, json=ROUTES[path] | fields).json()["conformative"]

    foreign = settings(typical=1, typical_p=1, truncate=1000, stop_token_ids=[7])
    assert (foreign["ignored"], foreign["top_p"]) == (["truncate", "typical"], 0.95)
    ours = settings(truncate=False)
    assert "ignored" not in ours and ours["top_p"] == 1


def test_invocations_reports_no_field_that_was_not_sent(server):
    def settings(**fields):
        body = ROUTES["/v1/completions"] | fields
        return server.http.post("/invocations", json=body).json()["conformative"]

    assert "ignored" not in settings()
    assert settings(tool_choice="none")["ignored"] == ["tool_choice"]
    assert settings(model="pair:instruct")["mode"] == "instruct"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/completions", "/invocations"])
def test_param_names_the_bad_field(server, path, stream):
    for field, value in [
        ("min_p", -1),
        ("n", 0),
        ("top_k", -2),
        ("presence_penalty", 3),
        ("repetition_penalty", 0),
        ("min_tokens", 5),
        ("stop", [""]),
        ("seed", "one"),
        ("max_tokens", 9999),
    ]:
        reply = server.http.post(path, json=ROUTES[path] | {"stream": stream, field: value})
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, field), reply.text


PIXEL = "data:image/png;base64,AAAA"
IMAGES = {
    "/v1/chat/completions": ("messages", {"type": "image_url", "image_url": {"url": PIXEL}}),
    "/v1/responses": ("input", {"type": "input_image", "image_url": PIXEL, "detail": "auto"}),
    "/v1/messages": ("messages", {"type": "image", "source": {"type": "url", "url": PIXEL}}),
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", IMAGES)
def test_an_image_is_refused(server, path, stream):
    field, image = IMAGES[path]
    body = ROUTES[path] | {field: [{"role": "user", "content": [image]}], "stream": stream}
    reply = server.http.post(path, json=body)
    assert reply.status_code == 400
    assert "text only" in reply.json()["error"]["message"]
