"""Runs a job against an OpenAI-compatible server, and notes when each token arrives."""

import asyncio
import json
import time
import uuid
from typing import Any

import aiohttp  # It takes far less of the server's CPU for each chunk than httpx does.

from conformative import UserError
from conformative_server.commands.bench.workload import TOP_P, Job, Reply


async def stream(url: str, job: Job, mixed: bool) -> list[Reply]:
    settings = {
        "max_tokens": job.new_tokens,
        "ignore_eos": True,
        "temperature": 1.0,
        "top_p": TOP_P,
        "stream": True,
        "return_token_ids": True,
        "cache_salt": uuid.uuid4().hex,  # No run may find an earlier run's prompts in the cache.
    } | ({"gamma": job.gamma} if mixed else {})

    async def converse(prompt: list[int]) -> list[Reply]:
        replies = []
        for follow_up in [*job.follow_ups, []]:
            replies.append(await _complete(session, settings | {"prompt": prompt}))
            prompt = prompt + replies[-1].token_ids + follow_up
        return replies

    unlimited = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(
        url, connector=unlimited, timeout=aiohttp.ClientTimeout(), read_bufsize=1 << 20
    ) as session:
        conversations = await asyncio.gather(*map(converse, job.prompts))
    return [reply for replies in conversations for reply in replies]


async def _complete(session: aiohttp.ClientSession, body: dict[str, Any]) -> Reply:
    reply, sent_s = Reply([], []), time.perf_counter()
    async with session.post("/v1/completions", json=body) as response:
        if not response.ok:
            raise UserError(f"The server answered {response.status}: {await response.text()}")
        async for line in response.content:
            if not line.startswith(b"data: {"):
                continue
            chunk = json.loads(line.removeprefix(b"data: "))
            if "error" in chunk:
                raise UserError(f"The server broke off a reply: {chunk['error']}")
            for choice in chunk["choices"]:
                token_ids = choice.get("token_ids") or []
                reply.token_ids.extend(token_ids)
                reply.arrivals_s.extend([time.perf_counter() - sent_s] * len(token_ids))
    return reply
