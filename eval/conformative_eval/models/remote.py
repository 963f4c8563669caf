"""An embedder behind an OpenAI-compatible URL. It has its own key, so the server's never leaks."""

from functools import partial
from itertools import batched

import httpx
import numpy as np

from conformative import UserError
from conformative_client import Server
from conformative_client.endpoint import Endpoint
from conformative_client.notices import notify
from conformative_client.replies import Fatal, Rejected
from conformative_client.sender import Sender
from conformative_client.values import parse_json
from conformative_eval.words import count_words, windows

WINDOW_WORDS = 150  # within 256 tokens of English, the shortest window in common use
_INPUTS_PER_REQUEST = 32


class EmbeddingEndpoint(Endpoint):
    def __init__(self, url: str, model: str, window_words: int) -> None:
        url = url.rstrip("/").removesuffix("/embeddings")
        super().__init__(Server(url=url, api_key_env="EMBEDDER_API_KEY", retries=4, backoff_s=0.5))
        self._model, self._window_words = model, window_words

    async def embed(self, texts: list[str]) -> np.ndarray:
        """Windows are cut here, because some servers truncate a long input without saying so."""
        size = self._window_words
        pieces = [(row, piece) for row, text in enumerate(texts) for piece in windows(text, size)]
        owners, inputs = zip(*pieces, strict=True)
        vectors, sender = [], Sender(self, None, notify)
        async with self.connect() as client:
            for batch in batched(inputs, _INPUTS_PER_REQUEST, strict=False):
                body, parse = {"model": self._model, "input": batch}, partial(_vectors, len(batch))
                try:
                    vectors += await sender.send(client, "embeddings", body, parse)
                except (Rejected, Fatal) as error:
                    raise UserError(f"the embedder at {self.name}: {error}.") from None
        weights = np.zeros((len(texts), len(inputs)))
        weights[owners, range(len(inputs))] = [count_words(piece) for piece in inputs]
        return weights / weights.sum(axis=1, keepdims=True) @ np.array(vectors)


def _vectors(count: int, response: httpx.Response) -> list[list[float]]:
    try:
        by_index = {item["index"]: item["embedding"] for item in parse_json(response.text)["data"]}
        return [by_index[index] for index in range(count)]
    except ValueError, LookupError, TypeError:
        raise Rejected("it did not answer with vectors") from None
