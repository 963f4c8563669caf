"""The client's fake server with embeddings added, and small helpers."""

import json
import random
import zlib

import numpy as np

from tests.client.fake import FakeServer, Reply


def vector(text):
    """The mean of a fixed random vector for each word."""
    seeds = (zlib.crc32(word.encode()) for word in text.split())
    return np.mean([np.random.default_rng(seed).normal(size=24) for seed in seeds], axis=0)


def prose(seed, vocabulary=50, length=12):
    """The larger the vocabulary, the more texts differ."""
    rng = random.Random(seed)
    return " ".join(f"w{rng.randrange(vocabulary)}" for _ in range(length))


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


class FakeModels(FakeServer):
    def __init__(self, **options):
        super().__init__(**options)
        self.embedded, self.keys, self.embedding_script = [], set(), []

    @property
    def embedder(self):
        return {"embedder": "words", "embedder_url": self.url}

    @property
    def flags(self):
        return ["--embedder", "words", "--embedder-url", self.url]

    async def _route(self, path, headers, content):
        self.keys.add(headers.get("authorization"))
        if path != "/v1/embeddings":
            return await super()._route(path, headers, content)
        if self.embedding_script:
            return self.embedding_script.pop(0)
        texts = json.loads(content)["input"]
        self.embedded += texts
        data = [{"index": i, "embedding": vector(text).tolist()} for i, text in enumerate(texts)]
        return Reply(200, {"data": data[::-1]})
