"""An OpenAI-compatible server on loopback that stalls, throttles and disconnects on request.

    with FakeServer() as fake:
        fake.script = [error(429, retry_after=1), DISCONNECT, STALL]  # the next three requests
        fake.respond = lambda body: error(400) if "bad" in str(body) else "a story"  # the rest
        generate(prompts, out, server=Server(url=fake.url))
        assert fake.bodies[0]["gamma"] == 0.5

`python -m tests.client.fake [--port P]` runs one as a process, and prints its URL.
"""

import argparse
import asyncio
import json
import random
import threading
import time
from contextlib import suppress
from typing import NamedTuple

WORDS = ["rain", "door", "she", "ran", "the", "old", "ship", "sang", "under", "glass", "no", "moon"]
DISCONNECT = object()  # close the connection without a reply
CUT_SHORT = object()  # close it in the middle of a reply
STALL = object()  # never reply
DRIP = object()  # send a byte now and then, and never finish


class Reply(NamedTuple):
    status: int
    body: object  # bytes, or anything JSON
    headers: tuple = ()


def error(status, message="no luck", retry_after=None):
    headers = () if retry_after is None else (("Retry-After", retry_after),)
    return Reply(status, {"error": {"message": message, "code": status}}, headers)


def choice(finish_reason="stop", tokens=None, **message):
    """A chat reply with exactly these message fields."""
    choices = [{"message": message, "finish_reason": finish_reason}]
    return Reply(200, {"choices": choices, "usage": {"completion_tokens": tokens}})


def story(body, num_words=12):
    """A text that depends on the seed alone."""
    return " " + " ".join(random.Random(body.get("seed")).choices(WORDS, k=num_words))


def pair_cards(name="pair", base="org/base", gamma=0.5):
    pair = {
        "instruct": "org/instruct",
        "base": base,
        "instruct_revision": "1",
        "base_revision": "2",
    }
    names = {name: {"gamma": gamma}, f"{name}:instruct": {"gamma": 1.0}, f"{name}:base": {}}
    names[f"{name}:diverse"] = {"gamma": 1.0, "spread": 1.0}
    return [{"id": id, "conformative": {**pair, "settings": s}} for id, s in names.items()]


class FakeServer:
    """Looks like Conformative, or with `ours=False` like any other server. Runs on a thread.

    An answer, from `script` or else `respond(body)`, is a text, a `Reply`, or one of
    `DISCONNECT`, `CUT_SHORT`, `STALL` and `DRIP`. `stop` then `start` restarts it on its port.
    """

    def __init__(self, *, ours=True, key=None, port=0, delay_s=0.0, capacity=None, respond=story):
        self.cards = pair_cards() if ours else [{"id": "plain", "root": "org/plain"}]
        self.key, self.port, self.delay_s, self.respond = key, port, delay_s, respond
        self.capacity = capacity  # with this many in flight, others get 429
        self.script = []
        self.record = True
        self.bodies, self.paths, self.times = [], [], []  # of the POST requests
        self.in_flight = self.peak_in_flight = 0
        self._thread = None

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()

    def start(self):
        ready = threading.Event()
        self._thread = threading.Thread(target=asyncio.run, args=[self._serve(ready)], daemon=True)
        self._thread.start()
        assert ready.wait(10), "the fake server did not start"
        return self

    def stop(self):
        if self._thread:
            self._loop.call_soon_threadsafe(self._stopping.set)
            self._thread.join()
            self._thread = None

    async def _serve(self, ready):
        self._loop, self._stopping = asyncio.get_running_loop(), asyncio.Event()
        server = await asyncio.start_server(self._connection, "127.0.0.1", self.port, backlog=4096)
        self.port = server.sockets[0].getsockname()[1]
        ready.set()
        await self._stopping.wait()
        self._loop.remove_reader(server.sockets[0])
        await asyncio.sleep(0.02)  # connections just accepted must reach a task, to be closed
        server.close()

    async def _connection(self, reader, writer):
        with suppress(asyncio.IncompleteReadError, ConnectionError, asyncio.CancelledError):
            while await self._exchange(reader, writer):
                pass
        writer.close()

    async def _exchange(self, reader, writer):
        start, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
        headers = {name.lower(): value for name, _, value in (x.partition(": ") for x in lines)}
        content = await reader.readexactly(int(headers.get("content-length", 0)))
        reply = await self._route(start.split()[1], headers, content)
        if reply is STALL:
            await reader.read()
        if reply is DRIP:
            writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 999999\r\n\r\n")
            while True:
                writer.write(b" ")
                await writer.drain()
                await asyncio.sleep(0.02)
        if reply is CUT_SHORT:
            writer.write(b'HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\n{"choices": [')
        if not isinstance(reply, Reply):
            return False
        data = reply.body if isinstance(reply.body, bytes) else json.dumps(reply.body).encode()
        fields = [("Content-Type", "application/json"), ("Content-Length", len(data))]
        head = "".join(f"{name}: {value}\r\n" for name, value in (*fields, *reply.headers))
        writer.write(f"HTTP/1.1 {reply.status} Fake\r\n{head}\r\n".encode() + data)
        return True

    async def _route(self, path, headers, content):
        if path == "/health":
            return Reply(200, {})
        if self.key and headers.get("authorization") != f"Bearer {self.key}":
            return error(401, f"wrong key: {headers.get('authorization')}")
        if path == "/v1/models":
            return Reply(200, {"data": [{**c, "created": time.time()} for c in self.cards]})
        if path not in ("/v1/completions", "/v1/chat/completions"):
            return error(404, "no such page")
        body = json.loads(content)
        if self.record:
            self.bodies.append(body)
            self.paths.append(path)
            self.times.append(time.monotonic())
        if body.get("model") not in [card["id"] for card in self.cards]:
            return error(404, "no such model")
        if self.in_flight == self.capacity:
            return error(429, "the queue is full", retry_after=0)
        answer = self.script.pop(0) if self.script else self.respond(body)
        self.in_flight += 1
        self.peak_in_flight = max(self.peak_in_flight, self.in_flight)
        try:
            await asyncio.sleep(self.delay_s)
        finally:
            self.in_flight -= 1
        return _completion(body, answer) if isinstance(answer, str) else answer


def _completion(body, text):
    content = {"message": {"content": text}} if "messages" in body else {"text": text}
    choices = [{"index": 0, "finish_reason": "stop", **content}]
    if body.get("n", 1) > 1:
        others = (_completion(body | {"n": 1}, f"{text} {i}") for i in range(1, body["n"]))
        choices += [other.body["choices"][0] for other in others]
        choices = [choice | {"token_ids": [0] * (i + 1)} for i, choice in enumerate(choices)]
    usage = {"prompt_tokens": 7, "completion_tokens": len(text.split()) + 1}
    return Reply(200, {"model": body["model"], "choices": choices, "usage": usage})


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--host", choices=["127.0.0.1"])
    parser.add_argument("--port", type=int, default=0)
    parser.add_argument("--delay", type=float, default=0.0, help="seconds before each reply")
    parser.add_argument("--words", type=int, default=12, help="in each reply")
    args = parser.parse_args()
    fake = FakeServer(port=args.port, delay_s=args.delay, respond=lambda b: story(b, args.words))
    fake.record = False
    print(fake.start().url, flush=True)
    threading.Event().wait()
