"""Texts to vectors, through the cache."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

import numpy as np

from conformative import UserError
from conformative_eval.models.cache import cached
from conformative_eval.models.checkpoints import fingerprint, loaded
from conformative_eval.models.remote import WINDOW_WORDS, EmbeddingEndpoint

JINA = "jinaai/jina-embeddings-v3-hf"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


class Embedder:
    """A Hugging Face encoder, or with `url` a model behind `/v1/embeddings`.

    A text longer than `window` (tokens; for an endpoint, words) is pooled over windows.
    """

    def __init__(self, model: str = JINA, url: str | None = None, window: int | None = None):
        self._model, self._window = model, window
        self._endpoint = EmbeddingEndpoint(url, model, window or WINDOW_WORDS) if url else None
        self.name = f"{model} at {self._endpoint.name}" if self._endpoint else model

    def __call__(self, texts: Sequence[str]) -> np.ndarray:  # [num_texts, width], not unit length
        return cached(self.identity, texts, self._compute, "embedding")

    @cached_property
    def identity(self) -> tuple[object, ...]:
        try:
            model = self.name if self._endpoint else fingerprint(self._model)
        except UserError as error:
            raise self._unavailable(error) from None
        return "embedding", model, self._window

    def _compute(self, texts: list[str]) -> np.ndarray:
        if self._endpoint:
            with ThreadPoolExecutor(1) as thread:  # a notebook's own event loop is already running
                vectors = thread.submit(asyncio.run, self._endpoint.embed(texts)).result()
        else:
            vectors = self._encoder(texts)
        if not (np.isfinite(vectors).all() and vectors.any(axis=1).all()):
            raise UserError(f"{self.name} gave a vector that is zero or not finite.")
        return vectors

    @cached_property
    def _encoder(self) -> Callable[[list[str]], np.ndarray]:
        from conformative_eval.models.encoder import Encoder

        try:
            return loaded(Encoder, self.identity, self._model, self._window)
        except (UserError, OSError) as error:
            raise self._unavailable(error) from None

    def _unavailable(self, error: Exception) -> UserError:
        example = f", such as the small {MINILM}" * (self._model != MINILM)
        return UserError(f"{error}\nName another embedder with --embedder{example}.")
