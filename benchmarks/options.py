"""What each request feature costs, against a plain mixed request. None may exceed 1.5 times.

    python -m benchmarks.options [--concurrency 16] [--tokens 64] [--rounds 3] [flags of serve]

The cost is the wall time of CONCURRENCY samples at once, divided by the tokens generated. Rounds
go through all features in turn, after one that warms up, and the median counts.
"""

import argparse
import json
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from typing import Any

from benchmarks.harness import Server

LIMIT = 1.5
PROMPT = "Write a long story about a lighthouse keeper who has never seen the sea."
SCHEMA = {
    "type": "object",
    "properties": {"lines": {"type": "array", "items": {"type": "string"}, "minItems": 50}},
    "required": ["lines"],
}
TOOL = {"type": "function", "function": {"name": "write", "parameters": SCHEMA}}
CHAT, TEXT, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
FEATURES: dict[str, tuple[str, dict[str, Any]]] = {
    "plain": (CHAT, {}),
    "stream with usage": (CHAT, {"stream": True, "stream_options": {"include_usage": True}}),
    "n": (CHAT, {"n": 4}),
    "seed": (CHAT, {"seed": 1}),
    "stop strings": (CHAT, {"stop": ["@@@", "###!"]}),
    "penalties": (
        CHAT,
        {"presence_penalty": 0.5, "frequency_penalty": 0.5, "repetition_penalty": 1.1},
    ),
    "logit_bias": (CHAT, {"logit_bias": {str(token): -1 for token in range(300, 400)}}),
    "min_tokens": (CHAT, {"min_tokens": 8}),
    "bad_words": (CHAT, {"bad_words": ["lighthouse", "the sea"]}),
    "top_k": (CHAT, {"top_k": 40}),
    "min_p": (CHAT, {"min_p": 0.05}),
    "typical_p": (CHAT, {"typical_p": 0.9}),
    "no truncation": (CHAT, {"truncate": False}),
    "mix_before_truncation": (CHAT, {"mix_before_truncation": True}),
    "JSON schema": (
        CHAT,
        {
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "s", "schema": SCHEMA},
            }
        },
    ),
    "tool call": (CHAT, {"tools": [TOOL], "tool_choice": "required"}),
    "20 logprobs": (CHAT, {"logprobs": True, "top_logprobs": 20}),
    "echo with logprobs": (TEXT, {"echo": True, "logprobs": 5}),
    "Responses API": (RESPONSES, {}),
}


def seconds_per_token(server: Server, feature: str, concurrency: int, max_tokens: int) -> float:
    path, fields = FEATURES[feature]
    body = {
        CHAT: {"messages": [{"role": "user", "content": PROMPT}], "max_tokens": max_tokens},
        TEXT: {"prompt": PROMPT, "max_tokens": max_tokens},
        RESPONSES: {"input": PROMPT, "max_output_tokens": max_tokens},
    }[path] | {"ignore_eos": True, **fields}

    def count_tokens(_: int) -> int:
        text = server.http.post(path, json=body).raise_for_status().text
        last = text.split("\n\n")[-3].removeprefix("data: ") if "stream" in body else text
        return json.loads(last)["usage"][
            "output_tokens" if path == RESPONSES else "completion_tokens"
        ]

    start = time.perf_counter()
    with ThreadPoolExecutor(concurrency) as pool:
        num_tokens = sum(pool.map(count_tokens, range(max(1, concurrency // fields.get("n", 1)))))
    return (time.perf_counter() - start) / num_tokens


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--concurrency", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    args, flags = parser.parse_known_args()
    with Server(*flags, "--enable-auto-tool-choice", "--tool-call-parser=hermes") as server:
        _, *rounds = (
            {name: seconds_per_token(server, name, args.concurrency, tokens) for name in FEATURES}
            for tokens in [8, *[args.tokens] * args.rounds]
        )
    costs = {name: median(times[name] for times in rounds) for name in FEATURES}
    print("| Feature | Tokens/s | Time against plain |\n|---|---|---|")
    for name, cost in costs.items():
        print(f"| {name} | {1 / cost:.0f} | {cost / costs['plain']:.2f} |")
    return max(costs.values()) > LIMIT * costs["plain"]


if __name__ == "__main__":
    raise SystemExit(main())
