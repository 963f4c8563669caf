"""A tiny pair with no key, under overload, bad input and signals."""

import asyncio
import json
from itertools import product

import httpx
import pytest

from benchmarks.crash import crash
from benchmarks.fuzz import fuzz
from benchmarks.harness import Server, survivors
from benchmarks.soak import EXPECTED, soak
from tests.server.api.pair import ROUTES

CAPACITY = 4
LONG = {"prompt": "Once", "max_tokens": 250, "ignore_eos": True}


@pytest.fixture(scope="module")
def shared(tiny_folders, tmp_path_factory):
    instruct, base = tiny_folders
    limits = f"--max-num-seqs={CAPACITY}", f"--max-num-queued-reqs={2 * CAPACITY}"
    cold = {"VLLM_CACHE_ROOT": str(tmp_path_factory.mktemp("cache"))}
    with Server(instruct, "--base", base, "--max-model-len=256", *limits, env=cold) as server:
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


def test_the_base_is_hidden_by_default(tiny, tiny_folders):
    by_name = tiny.http.post("/v1/completions", json=LONG | {"model": f"{tiny_folders[0]}:base"})
    by_option = tiny.http.post("/v1/completions", json=LONG | {"base_only": True})
    assert (by_name.status_code, by_option.status_code) == (404, 400)


def test_without_a_key_only_the_servers_own_pages_get_in(tiny):
    def status(origin, **headers):
        return tiny.http.get("/v1/models", headers={"Origin": origin, **headers}).status_code

    assert status(tiny.url) == 200
    assert status("https://stranger.test") == status("null") == status("http://127.0.0.1:1") == 403
    assert status("http://rebound.test", Host="rebound.test") == 403


def test_a_full_queue_gets_429_and_a_disconnect_frees_it(tiny, tiny_folders):
    finished = tiny.metric("vllm:request_success_total", finished_reason="length")
    filling = LONG | {"n": 2 * CAPACITY, "stream": True}
    with tiny.http.stream("POST", "/v1/completions", json=filling) as first:
        assert first.status_code == 200
        for (path, body), stream in product(ROUTES.items(), [False, True]):
            reply = tiny.http.post(path, json=body | {"model": tiny_folders[0], "stream": stream})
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
    statuses, faults = fuzz(tiny, 300)
    assert not faults, "\n".join(faults)
    assert statuses[400] > 100 and statuses[200] > 10
    assert tiny.is_healthy()


def test_overload_gets_no_5xx_and_hangs_no_request(tiny):
    outcomes, _ = asyncio.run(soak(tiny, CAPACITY, duration_s=5, max_tokens=16))
    assert {"completed", "streamed", "HTTP 429"} <= outcomes.keys() <= EXPECTED
    assert tiny.becomes_idle()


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
