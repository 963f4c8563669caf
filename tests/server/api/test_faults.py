"""A tiny pair with no key, under overload, bad input and signals."""

import asyncio
import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from itertools import product

import anthropic
import httpx
import openai
import pytest
from safetensors.torch import load_file, save_file

from benchmarks.harness import Server, survivors
from tests.server.api.pair import ROUTES, STORY
from tests.server.tiny import tiny_pair
from tests.stress.crash import crash
from tests.stress.fuzz import (
    CHAT,
    STOP,
    TOKEN,
    WATCHED,
    WORD,
    fuzz,
    hostile_cases,
    malformed_cases,
    objects,
    tokens,
)
from tests.stress.soak import EXPECTED, soak

CAPACITY = 4
STALL_S = 2
LONG = {"prompt": "Once", "max_tokens": 250, "ignore_eos": True}
NO_SUCH_BYTE = "\x04"  # No token of this vocabulary holds it.
POISONS = 40_000, 40_001  # Reading one makes the instruct's scores NaN, and the other the base's.
JSON_OBJECT = {
    CHAT: {"response_format": {"type": "json_object"}},
    "/v1/messages": {
        "output_config": {"format": {"type": "json_schema", "schema": {"type": "object"}}}
    },
}
ANTHROPIC_STATUSES = {"invalid_request_error": 400, "api_error": 500}

each_route = pytest.mark.parametrize(("path", "stream"), [*product(ROUTES, [False, True])])


def reaching(token):
    """Fields that draw `token` some twenty steps into the reply."""
    return {"logit_bias": {TOKEN: 100, token: 60}, "frequency_penalty": 2}


@pytest.fixture(scope="module")
def tiny_folders(tmp_path_factory):
    folders = tiny_pair(tmp_path_factory.mktemp("poisoned"))
    for folder, poison in zip(folders, POISONS, strict=True):
        weights = load_file(path := f"{folder}/model.safetensors")
        weights["model.embed_tokens.weight"][poison] = float("nan")
        weights["lm_head.weight"][POISONS, :] = 0  # too unlikely to be drawn by chance
        save_file(weights, path)
    return folders


@pytest.fixture(scope="module")
def shared(tiny_folders, tmp_path_factory):
    instruct, base = tiny_folders
    limits = f"--max-num-seqs={CAPACITY}", f"--max-num-queued-reqs={2 * CAPACITY}"
    cold = {"VLLM_CACHE_ROOT": str(tmp_path_factory.mktemp("cache"))}
    flags = f"--base={base}", "--max-model-len=256", "--served-model-name=pair", "--dtype=float32"
    env = cold | {"CONFORMATIVE_STALL_S": str(STALL_S)}
    with Server(instruct, *flags, *limits, env=env) as server:
        yield server


@pytest.fixture
def tiny(shared):
    if shared.process.poll() is not None:
        shared.start()
    assert shared.becomes_idle()
    return shared


def test_a_first_start_imports_vllm_once(tiny):
    """The engine is a fork, which maps the libraries at its parent's addresses."""
    parent, engine = (
        {m.addr for m in process.memory_maps(grouped=False) if m.path.endswith("libtorch_cpu.so")}
        for process in (tiny.processes()[0], tiny.engine())
    )
    assert parent and parent == engine


def test_the_printed_request_works(tiny, tiny_folders):
    assert f"with the base {tiny_folders[1]} on the CPU" in tiny.log
    assert tiny.http.get(tiny.log.split("Open ")[1].split()[0]).is_success
    url, body = tiny.log.split("curl ")[1].split()[0], tiny.log.split(" -d '")[1].split("'\n")[0]
    assert httpx.post(url, json=json.loads(body), timeout=60).json()["conformative"]["gamma"] == 0.5


def test_the_base_is_hidden_by_default(tiny):
    by_name = tiny.http.post("/v1/completions", json=LONG | {"model": "pair:base"})
    by_option = tiny.http.post("/v1/completions", json=LONG | {"base_only": True})
    assert (by_name.status_code, by_option.status_code) == (404, 400)


def test_without_a_key_only_the_servers_own_pages_get_in(tiny):
    def status(origin, **headers):
        return tiny.http.get("/v1/models", headers={"Origin": origin, **headers}).status_code

    assert status(tiny.url) == 200
    assert status("https://stranger.test") == status("null") == status("http://127.0.0.1:1") == 403
    assert status("http://rebound.test", Host="rebound.test") == 403


def test_a_full_queue_gets_429_and_a_disconnect_frees_it(tiny):
    finished = tiny.metric("vllm:request_success_total", finished_reason="length")
    filling = LONG | {"n": 2 * CAPACITY, "stream": True}
    with tiny.http.stream("POST", "/v1/completions", json=filling) as first:
        assert first.status_code == 200
        for (path, body), stream in product(ROUTES.items(), [False, True]):
            reply = tiny.http.post(path, json=body | {"stream": stream})
            assert (reply.status_code, reply.headers["Retry-After"]) == (429, "1")
    assert tiny.becomes_idle()
    with pytest.raises(httpx.ReadTimeout):
        tiny.http.post("/v1/completions", json=LONG | {"n": 2 * CAPACITY}, timeout=0.1)
    assert tiny.becomes_idle()
    assert tiny.http.post("/v1/completions", json=filling | {"max_tokens": 1}).is_success
    total = tiny.metric("vllm:request_success_total", finished_reason="length")
    assert total - finished == 2 * CAPACITY  # the last request's alone


@pytest.mark.parametrize(
    "fields",
    [
        '"stop": "\\ud800"',
        f'"repetition_detection": {{"max_pattern_size": "{10**30}", "min_count": 2}}',
        '"structured_outputs": 1',
        '"user": ' + "[" * 10**5,
    ],
    ids=["surrogate", "huge integer", "crashes a validator", "deep"],
)
@pytest.mark.parametrize("path", ["/v1/completions", "/invocations"])
def test_what_vllm_would_answer_with_500_gets_400(tiny, path, fields):
    body, headers = f'{{"prompt": "Hi", {fields}}}', {"Content-Type": "application/json"}
    assert tiny.http.post(path, content=body, headers=headers).status_code == 400


def test_malformed_requests_get_no_5xx(tiny):
    statuses, faults = fuzz(tiny, [*malformed_cases(tiny, 300, seed=0)])
    assert not faults, "\n".join(faults)
    assert statuses[400] > 100 and statuses[200] > 10


def test_hostile_sampling_gets_a_real_token_or_400(tiny):
    statuses, faults = fuzz(tiny, [*hostile_cases(50, seed=0)])
    assert not faults, "\n".join(faults)
    assert statuses[400] > 50 and statuses[200] > 50


def error_of(server, path, fields):
    """The status that a request failed with, and its error. A stream may have begun with 200."""
    length = "max_output_tokens" if "responses" in path else "max_tokens"
    reply = server.http.post(path, json=ROUTES[path] | {length: 64} | fields)
    *before, last = objects(reply)
    assert "error" in last and not any("error" in part for part in before), reply.text
    status = last["error"].get("code") or ANTHROPIC_STATUSES[last["error"]["type"]]
    assert reply.status_code == (200 if before else status)
    return status, last["error"]


@pytest.mark.parametrize(
    "fields", [{"repetition_penalty": 1e-46}, {"repetition_penalty": 1e-38, "top_k": 5}]
)
@each_route
def test_a_penalty_beyond_float32_gets_400(tiny, path, stream, fields):
    status, error = error_of(tiny, path, {"stream": stream} | fields)
    assert status == 400 and error["message"].startswith("repetition_penalty")


def test_the_least_top_p_keeps_the_likeliest_token(tiny):
    least, greedy = (
        tokens(tiny.http.post(CHAT, json=ROUTES[CHAT] | WATCHED | fields))
        for fields in ({"top_p": 1e-46}, {"temperature": 0})
    )
    assert least == [(token, 0) for token, _ in greedy] and len(least) == WATCHED["max_tokens"]


@each_route
def test_masks_that_leave_no_token_get_400(tiny, path, stream):
    cases = [
        {"allowed_token_ids": [STOP], "min_tokens": 3},
        {"allowed_token_ids": [TOKEN], "bad_words": [WORD * 16]},  # at the sixteenth step
        {"allowed_token_ids": [TOKEN], **JSON_OBJECT.get(path, JSON_OBJECT[CHAT])},
    ]
    if path == "/v1/responses":  # which has no `allowed_token_ids`
        cases = [{"structured_outputs": {"regex": start + NO_SUCH_BYTE}} for start in ("", "a{32}")]
    for fields in cases:
        status, error = error_of(tiny, path, {"stream": stream} | fields)
        assert status == 400 and "No token may come next" in error["message"], fields
        assert error.get("param") in (None, *fields)


@pytest.mark.parametrize("poison", POISONS)
@each_route
def test_scores_that_are_not_numbers_get_500(tiny, path, stream, poison):
    status, error = error_of(tiny, path, {"stream": stream} | reaching(poison))
    assert status == 500 and "NaN or infinite" in error["message"]


def test_both_official_clients_raise_when_a_stream_fails(tiny):
    request = {"model": "pair", "stream": True, "extra_body": reaching(POISONS[0])}
    chat = request | {"messages": STORY, "max_tokens": 64}
    with (
        openai.OpenAI(base_url=f"{tiny.url}/v1", api_key="unused", max_retries=0) as one,
        anthropic.Anthropic(base_url=tiny.url, api_key="unused", max_retries=0) as other,
    ):
        for create in (
            partial(one.chat.completions.create, **chat),
            partial(one.responses.create, **request, input="Hi", max_output_tokens=64),
            partial(other.messages.create, **chat),
        ):
            stream = create()
            with pytest.raises((openai.APIError, anthropic.APIError), match="NaN or infinite"):
                list(stream)


def test_a_failed_request_ends_its_own_samples_and_no_others(tiny):
    body = LONG | {"seed": 1}
    alone = tiny.http.post("/v1/completions", json=body).json()["choices"][0]["text"]
    finished = tiny.metric("vllm:request_success_total", finished_reason="length")
    with tiny.http.stream("POST", "/v1/completions", json=body | {"stream": True}) as beside:
        for fields, status in (
            ({"prompt": [[TOKEN], [POISONS[1]]]}, 500),
            ({"allowed_token_ids": [STOP], "min_tokens": 3, "n": 2}, 400),
        ):
            assert tiny.http.post("/v1/completions", json=LONG | fields).status_code == status
        assert tiny.metric("vllm:num_requests_running"), "too quick to show anything"
        beside.read()
    assert "".join(part["choices"][0]["text"] for part in objects(beside)) == alone
    assert tiny.becomes_idle()
    assert tiny.metric("vllm:request_success_total", finished_reason="length") == finished + 1


def test_spread_draws_no_more_than_the_queue_holds_and_ends_with_its_caller(tiny):
    body = LONG | {"spread": 1, "n": 2 * CAPACITY - 1}
    usage = tiny.http.post("/v1/completions", json=body | {"max_tokens": 1}).json()["usage"]
    assert usage["spread"]["drawn"] - usage["spread"]["dropped"] == body["n"]
    finished = tiny.metric("vllm:request_success_total", finished_reason="length")
    with pytest.raises(httpx.ReadTimeout):
        tiny.http.post("/v1/completions", json=body, timeout=0.3)
    assert tiny.becomes_idle()
    assert tiny.metric("vllm:request_success_total", finished_reason="length") == finished


def test_a_stopped_engine_fails_the_probes(tiny):
    engine, stopped_at = tiny.engine(), time.monotonic()
    engine.send_signal(signal.SIGSTOP)
    try:
        with pytest.raises(httpx.ReadTimeout):  # and its caller has left when the limit passes
            tiny.http.post("/v1/completions", json=LONG, timeout=0.2)
        while tiny.is_healthy():
            assert time.monotonic() - stopped_at < STALL_S + 10
            time.sleep(0.1)
        assert time.monotonic() - stopped_at > STALL_S - 0.5
        for probe in "/health", "/ping":
            reply = tiny.http.get(probe)
            assert reply.status_code == 503 and f"no progress for {STALL_S} s" in reply.text
    finally:
        engine.send_signal(signal.SIGCONT)
    assert tiny.http.post("/v1/completions", json=LONG | {"max_tokens": 1}).is_success
    assert tiny.is_healthy()


@pytest.mark.extended
def test_idleness_long_prompts_and_long_queues_pass_the_probes():
    """One token a step, one request at a time, and no statistics: nothing else comes back."""
    slow = "--max-num-batched-tokens=1", "--max-num-seqs=1", "--disable-log-stats"
    env = {"CONFORMATIVE_STALL_S": "1"}
    with Server("--max-model-len=512", *slow, env=env) as server, ThreadPoolExecutor() as pool:
        body = {"prompt": [[1] * 250, [2] * 250], "max_tokens": 1}
        for work in partial(time.sleep, 3), partial(server.http.post, "/v1/completions", json=body):
            done, started_at = pool.submit(work), time.monotonic()
            while not wait([done], timeout=0.1).done:
                assert server.is_healthy()
            assert time.monotonic() - started_at > 2.5, "too quick to show anything"
        assert done.result().is_success


def test_overload_gets_no_5xx_and_hangs_no_request(tiny):
    outcomes, _ = asyncio.run(soak(tiny, CAPACITY, duration_s=5, max_tokens=16))
    assert {"completed", "streamed", "HTTP 429"} <= outcomes.keys() <= EXPECTED
    assert tiny.becomes_idle()


@pytest.mark.extended
def test_a_killed_engine_ends_the_server_and_a_restart_loses_no_sample(tiny, tmp_path):
    outcome = crash(tiny, tmp_path, num_prompts=8, n=6, max_tokens=16)
    assert 0 < outcome.num_before < 48
    assert (outcome.num_lost, outcome.num_duplicates, outcome.num_orphans) == (0, 0, 0)
    assert (outcome.server_status, outcome.client_status) == (1, 0)


def test_sigterm_lets_running_requests_finish_and_refuses_new_ones(tiny):
    processes = tiny.processes()
    body = LONG | {"n": 2 * CAPACITY, "stream": True}
    with tiny.http.stream("POST", "/v1/completions", json=body) as running:
        tiny.process.terminate()
        while tiny.is_healthy():
            pass
        refused = tiny.http.post("/v1/completions", json=LONG)
        text = running.read().decode()
    assert refused.status_code == 503 and "Retry-After" in refused.headers
    assert text.count('"finish_reason":"length"') == 2 * CAPACITY
    assert tiny.process.wait(60) == 0
    assert not survivors(processes)


@pytest.mark.extended
def test_a_killed_server_leaves_no_engine(tiny):
    processes = tiny.processes()
    tiny.process.kill()
    tiny.process.wait()
    assert not survivors(processes)
