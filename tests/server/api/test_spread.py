"""`spread` over HTTP. Plain requests with the same seed show what it could choose from."""

from uuid import uuid4

import pytest

from conformative_server.decoding.choice import OPENING
from tests.server.api.pair import ROUTES
from tests.stress.fuzz import objects

CHAT = "/v1/chat/completions"
COLOURS = [" red", " blue", " green", " white"]
# One token long, and among these four.
COLOUR = {"prompt": "The colour was", "max_tokens": 1, "model": "pair:diverse", "truncate": False}


@pytest.fixture(scope="module")
def colour(server):
    ids = server.http.post("/tokenize", json={"prompt": "".join(COLOURS)}).json()["tokens"]

    def colour(headers=None, **fields):
        body = COLOUR | {"allowed_token_ids": ids} | fields
        return server.http.post("/v1/completions", json=body, headers=headers).json()

    return colour


def texts(reply):
    return [choice["text"] for choice in reply["choices"]]


def test_it_keeps_whole_ordinary_samples_and_stops_the_rest(server):
    length = OPENING + 12
    body = {"prompt": "Once upon a time", "max_tokens": length, "ignore_eos": True, "gamma": 1}
    body |= {"seed": 5, "logprobs": 0}
    reply = server.http.post("/v1/completions", json=body | {"n": 2, "spread": 0.3}).json()
    usage = reply["usage"]["spread"]
    plain = server.http.post("/v1/completions", json=body | {"n": usage["drawn"]}).json()
    expected = {choice["text"]: choice["logprobs"]["token_logprobs"] for choice in plain["choices"]}

    assert [choice["index"] for choice in reply["choices"]] == [0, 1]
    for choice in reply["choices"]:
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(
            expected[choice["text"]], abs=1e-3
        )
    assert (usage["drawn"], usage["dropped"]) == (4, 2)
    assert 2 * OPENING <= usage["dropped_tokens"] < 2 * length
    assert reply["usage"]["completion_tokens"] == 2 * length


def test_short_replies_buy_more_draws_until_none_repeats(colour):
    plain, apart = (colour(n=4, seed=1, spread=spread) for spread in (0, 1))
    assert len(set(texts(plain))) < 4
    assert sorted(texts(apart)) == sorted(COLOURS)
    assert apart["choices"][0]["logprobs"] is None
    assert "spread" not in plain["usage"]


def test_a_seed_repeats_streamed_or_not(client):
    question = [{"role": "user", "content": "Name a pet. Answer in JSON."}]
    request = {"model": "pair:diverse", "messages": question, "n": 3, "seed": 2, "max_tokens": 20}
    request["extra_body"] = {"structured_outputs": {"regex": r'\{"pet": "[a-z]{3,8}"\}'}}
    whole = client.chat.completions.create(**request)
    *chunks, last = client.chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    streamed = ["", "", ""]
    for (choice,) in (chunk.choices for chunk in chunks):
        streamed[choice.index] += choice.delta.content or ""
    assert streamed == [choice.message.content for choice in whole.choices]
    assert len(set(streamed)) == 3 and all(text.startswith('{"pet": "') for text in streamed)
    assert {choice.finish_reason for choice in whole.choices} == {"stop"}
    assert last.usage.spread["drawn"] == whole.usage.spread["drawn"] > 3


def test_it_avoids_the_texts_that_it_is_given(colour):
    for wanted in COLOURS[:2]:
        reply = colour(seed=1, avoid=[text for text in COLOURS if text != wanted])
        assert texts(reply) == [wanted]
        assert "avoid" not in reply["conformative"]


def test_a_group_remembers_its_replies(colour):
    group = uuid4().hex
    assert len({texts(colour(seed=1, group=group))[0] for _ in range(3)}) == 3


def test_regenerating_meets_only_the_callers_own_replies_to_that_conversation(colour):
    def has_siblings(**fields):
        return colour(**{"prompt": prompt} | fields)["usage"]["spread"]["drawn"] > 1

    prompt = f"{uuid4().hex}. The colour was"
    assert not has_siblings()
    assert has_siblings()
    for other in (
        {"user": "another"},
        {"cache_salt": "another"},
        {"headers": {"X-OpenWebUI-User-Id": "another"}},
        {"prompt": f"Well, {prompt}"},
        {"seed": 1},
    ):
        assert not has_siblings(**other), other


def test_500_samples_come_in_order_of_index(colour):
    reply = colour(n=500, seed=1, spread=0.05, prompt="It was")
    assert [choice["index"] for choice in reply["choices"]] == list(range(500))
    assert 500 < reply["usage"]["spread"]["drawn"] == 500 + reply["usage"]["spread"]["dropped"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", [path for path in ROUTES if "batch" not in path])
def test_every_route_reports_what_was_drawn(server, path, stream):
    body = ROUTES[path] | {"model": "pair:diverse", "avoid": ["Once"], "stream": stream}
    if stream and "max_tokens" in body and path != "/v1/messages":
        body["stream_options"] = {"include_usage": True}
    parts = [part.get("response", part) for part in objects(server.http.post(path, json=body))]
    usage = [part["usage"] for part in parts if part.get("usage")][-1]["spread"]
    assert usage["drawn"] - 1 == usage["dropped"] == usage["dropped_tokens"] > 0


def test_at_temperature_0_nothing_is_spare(colour):
    assert colour(temperature=0, avoid=COLOURS)["usage"]["spread"]["dropped"] == 0
