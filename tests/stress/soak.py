"""Overload a server with mixed options, streams and disconnects.

The server runs `capacity` samples at once and queues as many again. Four times as many clients
each send one request after another, so some wait and some are refused.
"""

import asyncio
import json
import random
import time
from collections import Counter
from typing import Any

import aiohttp

from benchmarks.harness import Server

OVERLOAD = 4
HUNG_AFTER_S = 300
EXPECTED = {"completed", "streamed", "disconnected", "HTTP 429"}
OPTIONS: list[dict[str, Any]] = [
    {},
    {"n": 2},
    {"seed": 1, "top_k": 40},
    {"temperature": 0},
    {"temperature": 1.3, "min_p": 0.05},
    {"typical_p": 0.9},
    {"truncate": False},
    {"control_tokens": "mix", "base_context": "same"},
    {"mix_before_truncation": True},
    {"presence_penalty": 0.5, "logit_bias": {"260": -5}},
    {"stop": ["."], "min_tokens": 1},
    {"structured_outputs": {"regex": "[A-Za-z ,.]+"}},
]


def draw_request(rng: random.Random, max_tokens: int) -> tuple[str, dict[str, Any]]:
    prompt = f"Write story {rng.randrange(10**6)}." + " Make it strange." * rng.randrange(8)
    body = {
        "gamma": rng.choice([0.2, 0.5, 0.8, 1.0]),
        "max_tokens": rng.randint(1, max_tokens),
        "stream": rng.random() < 0.5,
        **rng.choice(OPTIONS),
    }
    if rng.random() < 0.3:
        return "/v1/completions", body | {"prompt": prompt, "logprobs": rng.choice([None, 5])}
    return "/v1/chat/completions", body | {"messages": [{"role": "user", "content": prompt}]}


async def attempt(session: aiohttp.ClientSession, path: str, body: dict[str, Any]) -> str:
    async with session.post(path, json=body) as response:
        text = await response.text()
    if response.status == 429:
        await asyncio.sleep(int(response.headers["Retry-After"]))
    if response.status != 200:
        return f"HTTP {response.status}"
    events = [line[6:] for line in text.split("\n") if line.startswith("data: {")]
    chunks = [json.loads(event) for event in (events if body["stream"] else [text])]
    ends = [choice["finish_reason"] for chunk in chunks for choice in chunk.get("choices", ())]
    if ends.count("stop") + ends.count("length") != body.get("n", 1):
        return "unfinished"
    if chunks[0]["conformative"]["gamma"] != body["gamma"]:
        return "wrong settings"
    return "streamed" if body["stream"] else "completed"


async def soak(
    server: Server, capacity: int, duration_s: float, max_tokens: int = 64
) -> tuple[Counter[str], list[float]]:
    """How each request ended, and the server's memory in MiB at even intervals."""
    outcomes: Counter[str] = Counter()
    memory_mb, deadline = [], time.monotonic() + duration_s

    async def client(session: aiohttp.ClientSession, rng: random.Random) -> None:
        while time.monotonic() < deadline:
            leaves = rng.random() < 0.15
            try:
                async with asyncio.timeout(rng.expovariate(0.5) if leaves else HUNG_AFTER_S):
                    outcomes[await attempt(session, *draw_request(rng, max_tokens))] += 1
            except TimeoutError:
                outcomes["disconnected" if leaves else "hung"] += 1
            except aiohttp.ClientError as error:
                outcomes[type(error).__name__] += 1

    async def watch_memory() -> None:
        while time.monotonic() < deadline:
            memory_mb.append(await asyncio.to_thread(server.memory_mb))
            await asyncio.sleep(max(1, duration_s / 100))

    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
    async with aiohttp.ClientSession(server.url, headers=server.headers, connector=connector) as s:
        clients = (client(s, random.Random(seed)) for seed in range(OVERLOAD * capacity))
        await asyncio.gather(watch_memory(), *clients)
    return outcomes, memory_mb
