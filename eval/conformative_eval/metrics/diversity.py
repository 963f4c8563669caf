"""Diversity of one set of texts, with no reference."""

import warnings
from collections.abc import Sequence

import numpy as np

from conformative_eval.metrics import Undefined
from conformative_eval.metrics.ngrams import ngram_counts, word_ids

ORDERS = (1, 2, 3, 4)
ENTROPY_RANK = 20  # the K of the metric's authors


def vendi(kernel: np.ndarray) -> float:  # [n, n], with ones on the diagonal
    """The effective number of different items, from 1 to n."""
    from vendi_score.vendi import score_K

    if not len(kernel):
        raise Undefined("there are no texts")
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of SciPy's names
        return float(score_K(np.asarray(kernel, np.float64)))


def vendi_ngram(texts: Sequence[str], orders: Sequence[int] = ORDERS) -> float:
    """Vendi Score under the mean of the cosine kernels on n-gram counts."""
    return vendi_of_words(word_ids(texts), orders)


def vendi_of_words(texts: Sequence[np.ndarray], orders: Sequence[int] = ORDERS) -> float:
    if not texts:
        raise Undefined("there are no texts")
    counts = (ngram_counts(texts, n) for n in orders)
    return vendi(np.mean([_cosines((c @ c.T).toarray()) for c in counts], axis=0))


def vendi_embedding(vectors: np.ndarray) -> float:  # [n, width]
    """Vendi Score under the cosine kernel."""
    vectors = np.asarray(vectors, np.float64)
    return vendi(_cosines(vectors @ vectors.T))


def truncated_entropy(vectors: np.ndarray, rank: int = ENTROPY_RANK) -> float:  # [n, width], raw
    """Entropy of a Gaussian fitted along the vectors' `rank` main axes."""
    vectors = np.asarray(vectors, np.float64)
    if rank >= len(vectors):
        raise Undefined(f"K = {rank} needs more than {len(vectors)} texts")
    singular = np.linalg.svd(vectors - vectors.mean(axis=0), compute_uv=False)[:rank]
    noise = np.finfo(np.float32).eps * np.linalg.norm(vectors)  # embedders work in float32
    if len(singular) < rank or singular[-1] <= noise:
        raise Undefined(f"a prompt's texts span fewer than K = {rank} dimensions")
    variances = singular**2 / (len(vectors) - 1)
    return float(rank / 2 * np.log(2 * np.pi * np.e) + np.log(variances).sum() / 2)


def _cosines(products: np.ndarray) -> np.ndarray:
    lengths = np.sqrt(products.diagonal())
    if not lengths.all():
        raise Undefined("a vector is zero")
    return products / np.outer(lengths, lengths)
