"""Send requests that are meant to break the server, and check that it stays right.

Malformed requests come from the server's own OpenAPI schema. Each starts from a good request. Up
to three fields then get a value of the right shape with extreme or ill-typed parts, and a few
bodies are damaged as bytes. Hostile requests are well formed, and aim at the sampler: they set its
fields to the edges of float32, or ask for masks that leave no token. After each batch a plain
request must get the answer that it got at the start.
"""

import json
import random
import re
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from typing import Any, NamedTuple
from uuid import uuid4

import httpx

from benchmarks.harness import Server

BATCH = 50
TIMEOUT_S = 60
CHAT = "/v1/chat/completions"
MESSAGES = [{"role": "user", "content": "Hi"}]
GOOD = {
    "/v1/chat/completions": {"messages": MESSAGES, "max_tokens": 2},
    "/v1/chat/completions/batch": {"messages": [MESSAGES], "max_tokens": 2},
    "/v1/completions": {"prompt": "Hi", "max_tokens": 2},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 2},
    "/v1/messages": {"messages": MESSAGES, "max_tokens": 2},
    "/invocations": {"messages": MESSAGES, "max_tokens": 2},
    "/tokenize": {"prompt": "Hi"},
    "/detokenize": {"tokens": [1]},
}
# Zero in float32, its least subnormal, a larger one, its least normal, its neighbours of 1, its
# greatest, and infinite.
EDGES = [1e-46, 1.4e-45, 1e-38, 1.2e-38, 1 - 6e-8, 1 + 1.2e-7, 3.4e38, 3.5e38]
EXTREMES: dict[str, list[Any]] = {
    "null": [None],
    "boolean": [True, False],
    "integer": [0, 1, 2, -1, -2, 49152, 2**31, 2**63, -(2**63) - 1, 10**30],
    "number": [0.0, -0.0, 0.5, -0.5, 1, *EDGES, -1e39, float("nan"), float("inf")],
    "string": [
        "",
        " ",
        "a",
        "0",
        "\0",
        "\ud800",
        "é🙂",
        "{{ 1 / 0 }}",
        "(",
        "<|im_end|>",
        "x" * 5000,
    ],
}
ANYTHING = [value for values in EXTREMES.values() for value in values] + [[], {}, [[]], [{}]]


NUMBERS = [
    "repetition_penalty",
    "temperature",
    "top_p",
    "min_p",
    "typical_p",
    "presence_penalty",
    "gamma",
    "xtc_probability",
]
TOKEN, WORD, STOP = 504, "The", 2  # under the default pair's tokenizer
AT_AN_EDGE = [
    *({field: edge} for field in NUMBERS for edge in EDGES),
    *({"spread": edge, "n": 2} for edge in EDGES),
    *({"xtc_threshold": edge, "xtc_probability": 1} for edge in EDGES),
    *({"seed": 2**63 - 1, "n": 2, "spread": spread} for spread in (0, 1)),
    *({"logit_bias": {TOKEN: edge}} for edge in (1e-46, 3.5e38, -3.5e38)),
]
TRUNCATIONS = [{}, {"top_k": 5}]
ALLOWED = [{"allowed_token_ids": [TOKEN]}, {"allowed_token_ids": [STOP]}]
RULED_OUT = [
    {"min_tokens": 3},
    {"min_tokens": 3, "stop_token_ids": [TOKEN]},
    {"response_format": {"type": "json_object"}},
    {"structured_outputs": {"choice": ["yes", "no"]}},
    {"bad_words": [WORD]},
    {"bad_words": [WORD * 2]},  # leaves no token only at the second step
    {"logit_bias": {TOKEN: -100, STOP: -100}},
    {"logit_bias": {TOKEN + 1: 100}},
]
CIRCUMSTANCES = [
    {"stream": True},
    {"n": 2, "spread": 1},
    {"temperature": 0},
    {"gamma": 0},
    {"gamma": 1},
    {"truncate": False},
    {"mix_before_truncation": True},
    {"control_tokens": "mix"},
    {"typical_p": 0.5},
    {"min_p": 1},
]
# A reply then shows each token's id and log-probability.
WATCHED = {"max_tokens": 6, "logprobs": True, "return_tokens_as_token_ids": True}


class Case(NamedTuple):
    path: str
    data: bytes
    hostile: dict[str, Any] | None = None  # the fields, if the reply's tokens are to be checked


def hostile_cases(count: int, seed: int) -> Iterator[Case]:
    """Every extreme value and every contradiction, then `count` combinations of them."""
    rng = random.Random(seed)
    single = [a | b for a, b in (*product(AT_AN_EDGE, TRUNCATIONS), *product(ALLOWED, RULED_OUT))]
    mixed = [
        rng.choice(single) | rng.choice(single) | rng.choice(CIRCUMSTANCES) for _ in range(count)
    ]
    for fields in single + mixed:
        body = GOOD[CHAT] | WATCHED | {"seed": rng.randrange(2**31)} | fields
        yield Case(CHAT, json.dumps(body).encode(), fields)


class Generator:
    def __init__(self, openapi: dict[str, Any], seed: int) -> None:
        self.openapi, self.rng = openapi, random.Random(seed)

    def cases(self, model: str, count: int) -> Iterator[Case]:
        rng = self.rng
        for path in rng.choices(list(GOOD), [6, 1, 6, 3, 1, 1, 1, 1], k=count):
            # /invocations declares no body, and takes that of the other routes.
            operation = self.openapi["paths"][path.replace("invocations", "v1/chat/completions")]
            content = operation["post"]["requestBody"]["content"]["application/json"]
            fields = self.resolve(content["schema"])["properties"]
            body = {"model": model, **GOOD[path]}
            if "stream" in fields and rng.random() < 0.3:
                body["stream"] = True
            for name in rng.sample(list(fields), min(len(fields), rng.randint(1, 3))):
                body[name] = self.value(fields[name])
            data = json.dumps(body).encode()
            if rng.random() < 0.03:
                cut = rng.randrange(len(data))
                data = rng.choice([data[:cut], data[:cut] + b"\xff" + data[cut:], b"[" * 10**5])
            yield Case(path, data)

    def resolve(self, schema: dict[str, Any]) -> dict[str, Any]:
        """Follow references, and choose among alternatives."""
        if "$ref" in schema:
            return self.resolve(
                self.openapi["components"]["schemas"][schema["$ref"].split("/")[-1]]
            )
        if choices := schema.get("anyOf") or schema.get("oneOf"):
            return self.resolve(self.rng.choice([c for c in choices if c != {"type": "null"}]))
        return schema

    def value(self, schema: Any, depth: int = 0) -> Any:
        rng = self.rng
        if not isinstance(schema, dict) or depth > 6 or rng.random() < 0.15:
            return rng.choice(ANYTHING)
        schema = self.resolve(schema)
        if "const" in schema or "enum" in schema:
            return rng.choice(schema.get("enum") or [schema["const"]])
        if schema.get("type") == "array":
            return [self.value(schema.get("items"), depth + 1) for _ in range(rng.randrange(3))]
        if schema.get("type") == "object":
            rest = {rng.choice(["1", "gamma", "type", ""]): schema.get("additionalProperties")}
            return {
                name: self.value(part, depth + 1)
                for name, part in schema.get("properties", rest).items()
                if name in schema.get("required", ()) or rng.random() < 0.5
            }
        return rng.choice(EXTREMES.get(schema.get("type"), ANYTHING))


def objects(reply: httpx.Response) -> list[dict[str, Any]]:
    """The reply's body, or each event of its stream."""
    if "event-stream" not in reply.headers["content-type"]:
        return [reply.json()]
    return [json.loads(data) for data in re.findall(r"^data: (\{.*)", reply.text, re.MULTILINE)]


def tokens(reply: httpx.Response) -> list[tuple[int, float | None]]:
    """The id and log-probability of each token that a `WATCHED` request was given."""
    return [
        (int(token["token"].removeprefix("token_id:")), token["logprob"])
        for part in objects(reply)
        for choice in part.get("choices", ())
        for token in (choice.get("logprobs") or {}).get("content") or ()
    ]


def fault_in(reply: httpx.Response, case: Case) -> str | None:
    if reply.is_server_error:
        return reply.text[:300]
    errors = [part["error"] for part in objects(reply) if part.get("error")]
    for error in errors:
        if error.get("code", 0) >= 500 or error["type"] == "api_error":
            return str(error)
    if case.hostile is None:
        return None
    if errors:  # vLLM blames the caller for a reply that holds NaN.
        return str(errors) if "not JSON compliant" in errors[0]["message"] else None
    sampled, allowed = tokens(reply), case.hostile.get("allowed_token_ids")
    real = (
        logprob is not None and -9999 < logprob <= 0 and (not allowed or token in allowed)
        for token, logprob in sampled
    )
    return None if sampled and all(real) else f"no real token in {sampled}"


def send(server: Server, case: Case) -> tuple[int, str | None]:
    """The status, and a line about the fault if there is one."""
    headers = {"Content-Type": "application/json"}
    try:
        reply = server.http.post(case.path, content=case.data, headers=headers, timeout=TIMEOUT_S)
        status, fault = reply.status_code, fault_in(reply, case)
    except httpx.TransportError as error:
        status, fault = 0, repr(error)
    return status, fault and f"{case.path} {case.hostile or case.data!r:.600}: {status} {fault}"


def plain_answer(server: Server) -> list[tuple[int, float | None]]:
    """Empty if there is none. With a new salt it is computed afresh, so it repeats exactly."""
    body = GOOD[CHAT] | WATCHED | {"seed": 0, "cache_salt": uuid4().hex}
    try:
        return tokens(server.http.post(CHAT, json=body, timeout=TIMEOUT_S))
    except httpx.TransportError:
        return []


def malformed_cases(server: Server, count: int, seed: int) -> Iterator[Case]:
    model = server.http.get("/v1/models").json()["data"][0]["id"]
    return Generator(server.http.get("/openapi.json").json(), seed).cases(model, count)


def fuzz(server: Server, cases: list[Case]) -> tuple[Counter[int], list[str]]:
    """The statuses, and a line for each fault. Stops at a batch that leaves the server broken."""
    right = plain_answer(server)
    assert right, "The server was broken from the start."
    statuses: Counter[int] = Counter()
    faults = []
    with ThreadPoolExecutor(8) as pool:
        for start in range(0, len(cases), BATCH):
            results = list(pool.map(partial(send, server), cases[start : start + BATCH]))
            statuses.update(status for status, _ in results)
            faults += [fault for _, fault in results if fault]
            if (answer := plain_answer(server)) != right:
                faults.append(f"After the batch at {start}, a plain request got {answer}.")
                break
    return statuses, faults
