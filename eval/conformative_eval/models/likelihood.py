"""How likely a reference language model finds each text, through the cache."""

from collections.abc import Sequence

import numpy as np

from conformative_eval.models.cache import cached
from conformative_eval.models.checkpoints import fingerprint, loaded
from conformative_eval.texts import Text


def likelihood(model: str, texts: Sequence[Text]) -> np.ndarray:
    """Mean log-probability of the tokens after the incipit; NaN where there are none."""

    def compute(new: list[Text]) -> np.ndarray:
        from conformative_eval.models.language_model import LanguageModel

        return loaded(LanguageModel, identity, model)(new)

    identity = "likelihood", fingerprint(model)
    return cached(identity, [t._replace(ended=None) for t in texts], compute, "likelihood")[:, 0]
