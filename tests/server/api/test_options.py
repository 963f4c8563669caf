"""A request's options and model name reach the sampler, or are refused by name."""

import json
from functools import cache
from unittest.mock import Mock

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from vllm import SamplingParams

from benchmarks.harness import Server
from conformative.options import DIVERSE, Options
from conformative.processes import SERVE_PLAIN
from conformative_server.api.names import extra_names
from conformative_server.engine.plan import Plan
from conformative_server.pair.config import PairConfig
from tests.server.api.pair import CREATIVE, ROUTES, STORY
from tests.server.tiny import BASE, INSTRUCT

PROMPT = "<|im_start|>user\nWrite a story.<|im_end|>\n<|im_start|>assistant\n"
AS_PRINTED = {"control_tokens": "mix", "base_context": "same"}


@cache
def next_logits(name):
    ids = AutoTokenizer.from_pretrained(INSTRUCT)(PROMPT, return_tensors="pt").input_ids
    with torch.no_grad():
        return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)(ids).logits[0, -1]


def expected_logprobs(gamma, temperature=1.0, top_p=0.95, bias=None):
    own, base = next_logits(INSTRUCT).double(), next_logits(BASE).double()
    processed = own.clone()
    for token, shift in (bias or {}).items():
        processed[int(token)] += shift
    probs, order = (processed / temperature).softmax(-1).sort(descending=True)
    scores = (processed + (1 - gamma) * (base - own)) / temperature
    scores[order[probs.cumsum(-1) - probs >= top_p]] = -torch.inf
    return scores.log_softmax(-1)


BIAS = {"504": 3.0, "6403": -2.0}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, {"gamma": 0.5}),
        ({"gamma": 0.2}, {"gamma": 0.2}),
        ({"vllm_xargs": {"gamma": 0.8}}, {"gamma": 0.8}),
        ({"model": "creative"}, {"gamma": CREATIVE["gamma"]}),
        ({"model": "creative", "gamma": 0.7}, {"gamma": 0.7}),
        ({"model": "pair:instruct", "truncate": True}, {"gamma": 1}),
        ({"model": "pair:diverse"}, {"gamma": 1}),
        ({"top_p": 1}, {"gamma": 0.5, "top_p": 0.95}),
        ({"truncate": False}, {"gamma": 0.5, "top_p": 2}),
        ({"top_p": 0.8, "temperature": 1.3}, {"gamma": 0.5, "top_p": 0.8, "temperature": 1.3}),
        ({"logit_bias": BIAS}, {"gamma": 0.5, "bias": BIAS}),
    ],
)
def test_logprobs_are_those_of_the_distribution_that_was_asked_for(server, fields, expected):
    body = {"prompt": PROMPT, "max_tokens": 1, "logprobs": 5, "return_tokens_as_token_ids": True}
    reply = server.http.post("/v1/completions", json=body | AS_PRINTED | fields).json()
    [top] = reply["choices"][0]["logprobs"]["top_logprobs"]
    tokens = [int(token.removeprefix("token_id:")) for token in top]
    oracle = expected_logprobs(**expected)[tokens].clamp(min=-9999)
    assert list(top.values()) == pytest.approx(oracle.tolist(), abs=1e-3)
    assert reply["model"] == fields.get("model", "pair")


@pytest.mark.parametrize("fields", [{}, {"top_p": 1}])
@pytest.mark.parametrize(("name", "checkpoint"), [("instruct", INSTRUCT), ("base", BASE)])
def test_one_model_alone_has_its_own_logprobs(server, name, checkpoint, fields):
    body = {"prompt": PROMPT, "max_tokens": 1, "logprobs": 20, "return_tokens_as_token_ids": True}
    reply = server.http.post("/v1/completions", json=body | fields | {"model": f"pair:{name}"})
    [top] = reply.json()["choices"][0]["logprobs"]["top_logprobs"]
    tokens = [int(token.removeprefix("token_id:")) for token in top]
    own = next_logits(checkpoint).double().log_softmax(-1)[tokens]
    assert list(top.values()) == pytest.approx(own.tolist(), abs=1e-3)


@pytest.mark.extended
@pytest.mark.parametrize(("name", "checkpoint"), [("instruct", INSTRUCT), ("base", BASE)])
def test_one_model_alone_draws_the_tokens_that_plain_vllm_draws(server, name, checkpoint):
    flags = ["--host=127.0.0.1", "--dtype=float32", "--logprobs-mode=processed_logprobs"]
    flags += ["--max-model-len=512", "--kv-cache-memory-bytes=100000000"]
    body = {"prompt": PROMPT, "max_tokens": 24, "logprobs": 0, "seed": 1}
    with Server(checkpoint, *flags, command=SERVE_PLAIN) as plain:
        for fields in {}, {"temperature": 1.5}, {"top_k": 40, "repetition_penalty": 1.2}:
            ours, theirs = (
                each.http.post("/v1/completions", json=body | fields | {"model": model}).json()
                for each, model in ((server, f"pair:{name}"), (plain, checkpoint))
            )
            ours, theirs = ours["choices"][0]["logprobs"], theirs["choices"][0]["logprobs"]
            assert ours["tokens"] == theirs["tokens"]
            assert ours["token_logprobs"] == pytest.approx(theirs["token_logprobs"], abs=1e-3)


@pytest.mark.parametrize("name", ["pair:instruct", "pair:base"])
def test_one_model_alone_ignores_the_operators_defaults(name):
    defaults = {"typical_p": 0.5, "gamma": 0.2, "spread": 1, "group": "all", "base_only": True}
    pair = PairConfig.parse({"base": BASE, "expose_base": True, "defaults": defaults})
    options = extra_names(["pair"], pair)[name].options({})
    plan = Plan.resolve(options, SamplingParams(), Mock(pair=pair))
    assert (plan.weight, plan.spread, plan.typical_p, plan.top_p) == (0, 0, 1, 1)
    assert f"pair:{plan.mode}" == name


def test_the_other_routes_sample_as_chat_does(server):
    def chat(**fields):
        return server.http.post("/v1/chat/completions", json={"messages": STORY} | fields).json()

    fields = {"max_tokens": 1, "logprobs": True}
    for gamma in 0.2, 1:
        [sampled] = chat(gamma=gamma, seed=3, **fields)["choices"][0]["logprobs"]["content"]
        for path in "/v1/chat/completions/batch", "/invocations":
            body = ROUTES[path] | fields | {"gamma": gamma, "seed": 3}
            [same] = server.http.post(path, json=body).json()["choices"][0]["logprobs"]["content"]
            assert same["logprob"] == pytest.approx(sampled["logprob"], abs=1e-3)
        body = {"gamma": gamma, "seed": 3, "include": ["message.output_text.logprobs"]}
        reply = server.http.post("/v1/responses", json=ROUTES["/v1/responses"] | body).json()
        [same] = reply["output"][0]["content"][0]["logprobs"]
        assert same["logprob"] == pytest.approx(sampled["logprob"], abs=1e-3)


@pytest.mark.parametrize("path", ROUTES)
def test_metrics_count_requests_by_mode_and_gamma(server, path):
    labels = {"mode": "mixed", "gamma": "0.9"}
    before = server.metric("conformative_requests_total", **labels)
    assert server.http.post(path, json=ROUTES[path] | {"gamma": 0.91}).is_success
    assert server.metric("conformative_requests_total", **labels) == before + 1
    assert server.metric("http_requests_total", handler=path, status="2xx") > 0


def test_models_lists_the_pair_first_and_what_each_name_implies(client):
    cards = {card.id: card.conformative for card in client.models.list()}
    assert list(cards) == ["pair", "pair:instruct", "creative", "pair:diverse", "pair:base"]
    assert [card["settings"]["gamma"] for card in cards.values()][:3] == [0.5, 1, 0.3]
    assert DIVERSE.items() <= cards["pair:diverse"]["settings"].items()
    assert cards["pair:base"]["settings"]["base_only"]
    assert (cards["pair"]["instruct"], cards["pair"]["base"]) == (INSTRUCT, BASE)
    assert len(cards["pair"]["instruct_revision"]) == len(cards["pair"]["base_revision"]) == 40


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, {"mode": "mixed", "gamma": 0.5, "top_p": 0.95, "temperature": 1}),
        ({"model": "creative"}, CREATIVE),
        ({"model": "pair:diverse"}, DIVERSE),
        ({"top_k": 5, "gamma": None}, {"gamma": 0.5, "top_k": 5, "top_p": 1}),
        ({"temperature": 0}, {"mode": "instruct"}),
        ({"vllm_xargs": {"truncate": False}}, {"truncate": False, "top_p": 1}),
        ({"best_of": 3, "store": None}, {"ignored": ["best_of"]}),
    ],
)
def test_replies_show_the_settings_that_took_effect(client, fields, expected):
    request = {"model": "pair", "messages": STORY, "max_tokens": 1, "extra_body": fields}
    reply = client.chat.completions.create(**request)
    chunks = list(client.chat.completions.create(**request, stream=True))
    assert expected.items() <= reply.conformative.items()
    assert chunks[0].conformative == reply.conformative
    assert {reply.model} == {chunk.model for chunk in chunks} == {fields.get("model", "pair")}


BAD_GAMMAS = ["high", "0.5", True, float("nan"), float("inf"), [1, 2], -0.1, 1.1]
BAD = [
    *(({"gamma": gamma}, "gamma") for gamma in BAD_GAMMAS),
    *(({"vllm_xargs": {"gamma": gamma}}, "gamma") for gamma in BAD_GAMMAS),
    ({"control_tokens": "drop"}, "control_tokens"),
    ({"spread": 1.5}, "spread"),
    ({"group": 7}, "group"),
    ({"avoid": "one text"}, "avoid"),
    ({"xtc_probability": 2}, "xtc_probability"),
    ({"model": "pair:instruct", "spread": 1}, "spread"),
    ({"truncate": "no"}, "truncate"),
    ({"gamma": 0.3, "vllm_xargs": {"gamma": 0.4}}, "gamma"),
    ({"model": "pair:instruct", "gamma": 0.3}, "gamma"),
    ({"vllm_xargs": {"Gamma": 0.3}}, "Gamma"),
]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", ROUTES)
def test_a_bad_option_is_refused_by_name_and_the_next_request_works(server, path, stream):
    good = ROUTES[path] | {"stream": stream}
    for fields, name in [*BAD, ({"gama": 0.3}, "gama")]:
        headers = {"Content-Type": "application/json"}
        reply = server.http.post(path, content=json.dumps(good | fields), headers=headers)
        assert reply.status_code == 400, fields
        assert reply.json()["error"]["message"].startswith(name)
        assert path == "/v1/messages" or reply.json()["error"]["param"] == name
    assert server.http.post(path, json=good).status_code == 200


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/completions", "/v1/responses"])
def test_a_stream_that_the_engine_refuses_gets_400(server, path):
    reply = server.http.post(path, json=ROUTES[path] | {"stream": True, "logit_bias": {"99999": 1}})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "logit_bias")


@pytest.mark.parametrize(
    ("path", "fields", "name"),
    [
        ("/v1/chat/completions", {"model": "pair:base"}, "model"),
        ("/v1/responses", {"base_only": True}, "model"),
        ("/v1/completions", {"use_beam_search": True}, "use_beam_search"),
        ("/v1/completions", {"model": "pair:base", "echo": True, "logprobs": 1}, "prompt_logprobs"),
    ],
)
def test_what_a_pair_cannot_do_is_refused(server, path, fields, name):
    reply = server.http.post(path, json=ROUTES[path] | fields)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, name)


def test_the_schema_has_every_option_and_no_route_that_would_misread_the_mixture(server):
    openapi = server.http.get("/openapi.json").json()
    for name in "ChatCompletionRequest", "CompletionRequest", "ResponsesRequest":
        fields = openapi["components"]["schemas"][name]["properties"]
        assert fields.keys() >= Options.model_fields.keys()
    assert not {"/generative_scoring", "/v1/decisions", "/v1/systemone"} & openapi["paths"].keys()
