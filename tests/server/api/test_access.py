"""Keys, origins and limits."""

import re

import httpx
import pytest

from tests.server.api.pair import KEY, ROUTES

OPEN = {"/health", "/ping", "/", "/docs", "/docs/oauth2-redirect", "/redoc", "/openapi.json"}
MIB = 2**20


def test_every_route_but_probes_and_pages_needs_the_key(server):
    """vLLM logs the app's route table as it starts."""
    routes = re.findall(r"Route: (\S+), Methods: ([A-Z, ]*[A-Z])", server.log)
    assert {"/invocations", "/tokenize", "/metrics", *OPEN} <= {path for path, _ in routes}
    routes += [("/metrics/", "GET"), ("/metricsx", "GET"), ("/health/", "GET")]
    wrong = {"Authorization": "Bearer wrong"}, {"Authorization": KEY}, {"x-api-key": "wrong"}
    for headers in {}, *wrong:
        with httpx.Client(base_url=server.url, headers=headers, follow_redirects=True) as http:
            for path, methods in routes:
                for method in methods.split(", "):
                    status = http.request(method, path).status_code
                    assert status == (200 if path in OPEN else 401), (method, path)


def test_options_is_no_way_round_the_key(server):
    assert httpx.options(f"{server.url}/metrics").status_code == 401


def test_a_refusal_has_the_shape_of_openais(server):
    for reply in httpx.get(f"{server.url}/v1/models"), server.http.get("/nowhere"):
        assert reply.json()["error"].keys() == {"message", "type", "param", "code"}


@pytest.mark.parametrize("origin", ["https://friend.test", "https://stranger.test"])
def test_only_listed_origins_pass_the_browsers_preflight(server, origin):
    headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
    reply = httpx.options(f"{server.url}/v1/completions", headers=headers)
    assert ("access-control-allow-origin" in reply.headers) == ("friend" in origin)


def test_no_prompt_or_key_is_logged(server):
    secret = "a-private-prompt"
    for fields in (
        {},
        {"gamma": "bad"},
        {"model": "absent"},
        {"max_tokens": 9999},
        {"max_tokens": "many"},
        {"stream": True, "logit_bias": {"99999": 1}},
        {"stream": True, "structured_outputs": {"regex": f"({secret}"}},
    ):
        body = {"messages": [{"role": "user", "content": secret}], "max_tokens": 1}
        for path in "/v1/chat/completions", "/v1/messages":
            server.http.post(path, json={"model": "pair"} | body | fields)
    assert "POST /v1/chat/completions" in server.log
    assert secret not in server.log
    assert KEY not in server.log


@pytest.mark.parametrize("chunked", [False, True])
def test_a_large_body_gets_413(server, chunked):
    parts = [b" " * MIB] * 17
    content, headers = iter(parts) if chunked else b"".join(parts), {"Content-Type": "text/json"}
    reply = server.http.post("/v1/completions", content=content, headers=headers)
    assert reply.status_code == 413
    assert "16 MiB" in reply.json()["error"]["message"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"n": 10**6}, "samples"),
        ({"n": 100, "prompt": ["a"] * 100}, "samples"),
        ({"prompt": ["a"] * 1025}, "1024"),
        ({"prompt": "word " * 600}, "512"),
        ({"prompt": "word " * (3 * MIB)}, "512"),
    ],
)
def test_a_request_past_a_limit_gets_400_that_names_it(server, fields, cause):
    reply = server.http.post("/v1/completions", json=ROUTES["/v1/completions"] | fields)
    assert reply.status_code == 400
    assert cause in reply.json()["error"]["message"]
