"""How likely a reference language model finds each text, through the cache."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from conformative_eval.models.cache import cached
from conformative_eval.models.checkpoints import fingerprint
from conformative_eval.texts import Text


class Likelihood:
    def __init__(self, model: str) -> None:
        self._model = model
        self._identity = ["likelihood", fingerprint(model)]

    def __call__(self, texts: Sequence[Text]) -> np.ndarray:
        """Mean log-probability of the tokens after the incipit; NaN where there are none."""
        items = [text._replace(ended=None) for text in texts]
        return cached(self._identity, items, lambda new: self._reader(new), "likelihood")[:, 0]

    @cached_property
    def _reader(self) -> Callable[[list[Text]], np.ndarray]:
        from conformative_eval.models.language_model import LanguageModel

        return LanguageModel(self._model)
