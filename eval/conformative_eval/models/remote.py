"""An embedder behind an OpenAI-compatible URL. It has its own key, so the server's never leaks."""

import asyncio
from collections.abc import Sequence
from itertools import count

import httpx
import numpy as np

from conformative import UserError
from conformative_client import Server
from conformative_client.endpoint import Endpoint
from conformative_client.replies import Fatal, Rejected, Transient
from conformative_client.values import parse_json
from conformative_eval.words import count_words, windows

WINDOW_WORDS = 150  # within 256 tokens of English, the shortest window in common use
_INPUTS_PER_REQUEST = 32
_RETRIES = 4


class EmbeddingEndpoint(Endpoint):
    def __init__(self, url: str, model: str, window_words: int) -> None:
        url = url.rstrip("/").removesuffix("/embeddings")
        super().__init__(Server(url=url, api_key_env="EMBEDDER_API_KEY"))
        self._model, self._window_words = model, window_words

    async def embed(self, texts: list[str]) -> np.ndarray:
        """Windows are cut here, because some servers truncate a long input without saying so."""
        size = self._window_words
        pieces = [(row, piece) for row, text in enumerate(texts) for piece in windows(text, size)]
        owners, inputs = zip(*pieces, strict=True)
        vectors = []
        async with self.connect() as client:
            for start in range(0, len(inputs), _INPUTS_PER_REQUEST):
                vectors += await self._ask(client, inputs[start : start + _INPUTS_PER_REQUEST])
        weights = np.zeros((len(texts), len(inputs)))
        weights[owners, range(len(inputs))] = [count_words(piece) for piece in inputs]
        return weights / weights.sum(axis=1, keepdims=True) @ np.array(vectors)

    async def _ask(self, client: httpx.AsyncClient, inputs: Sequence[str]) -> list[list[float]]:
        body = {"model": self._model, "input": inputs}
        attempts = count()
        while True:
            try:
                response = await self._send(client, "POST", "embeddings", body)
                data = parse_json(response.text)["data"]
                by_index = {item["index"]: item["embedding"] for item in data}
                return [by_index[index] for index in range(len(inputs))]
            except (Transient, Rejected, Fatal) as error:
                if not isinstance(error, Transient) or (attempt := next(attempts)) == _RETRIES:
                    raise UserError(f"the embedder at {self.name}: {error}.") from None
                await asyncio.sleep(min(max(error.retry_after_s, 2**attempt / 2), 60))
            except ValueError, LookupError, TypeError:
                raise UserError(f"{self.name}/embeddings did not answer with vectors.") from None
