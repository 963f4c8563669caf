"""Send malformed requests, generated from the server's own OpenAPI schema.

    python -m benchmarks.fuzz [--requests 5000] [--seed 0] [flags of conformative serve]

Each starts from a good request. Up to three fields from the schema then get a value of the right
shape with extreme or ill-typed parts, and a few bodies are damaged as bytes.
"""

import argparse
import json
import random
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx

from benchmarks.harness import Server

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
EXTREMES: dict[str, list[Any]] = {
    "null": [None],
    "boolean": [True, False],
    "integer": [0, 1, 2, -1, -2, 49152, 2**31, 2**63, -(2**63) - 1, 10**30],
    "number": [0.0, -0.0, 0.5, -0.5, 1, 1e-45, 1e39, -1e39, float("nan"), float("inf")],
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


class Generator:
    def __init__(self, openapi: dict[str, Any], seed: int) -> None:
        self.openapi, self.rng = openapi, random.Random(seed)

    def requests(self, model: str, count: int) -> Iterator[tuple[str, bytes]]:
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
            yield path, data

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


def fuzz(server: Server, count: int, seed: int = 0) -> tuple[Counter[int], list[str]]:
    """The statuses, and a line for each request that made the server fail."""

    def send(request: tuple[str, bytes]) -> tuple[int, str | None]:
        path, data = request
        try:
            reply = server.http.post(
                path, content=data, headers={"Content-Type": "application/json"}
            )
        except httpx.TransportError as error:
            return 0, f"{path} {data!r:.600}: {error!r}"
        failed = reply.is_server_error or 'data: {"error"' in reply.text
        return reply.status_code, f"{path} {data!r:.600}: {reply.text[-300:]}" if failed else None

    generator = Generator(server.http.get("/openapi.json").json(), seed)
    model = server.http.get("/v1/models").json()["data"][0]["id"]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(send, generator.requests(model, count)))
    return Counter(status for status, _ in results), [fault for _, fault in results if fault]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--seed", type=int, default=0)
    args, flags = parser.parse_known_args()
    with Server(*flags, "--expose-base", "--max-model-len=256") as server:
        statuses, faults = fuzz(server, args.requests, args.seed)
        alive = server.http.post("/v1/completions", json=GOOD["/v1/completions"]).is_success
    print(*faults, sep="\n")
    print(f"Statuses: {dict(sorted(statuses.items()))}. Faults: {len(faults)}. Engine up: {alive}")
    return bool(faults) or not alive


if __name__ == "__main__":
    raise SystemExit(main())
