"""Diversity of one set of texts, with no reference."""

from collections.abc import Sequence

import numpy as np
from scipy.linalg import eigvalsh
from scipy.special import entr

from conformative_eval.metrics import Undefined
from conformative_eval.metrics.ngrams import ngram_counts, word_ids

ORDERS = (1, 2, 3, 4)
ENTROPY_RANK = 20  # the K of the metric's authors
MAX_NGRAM_TEXTS = 10_000  # their kernel takes 0.8 GB, and its time grows with the cube
NEAR_DUPLICATE = 0.7  # under the kernel of n-gram Vendi
_WRAPPING = " \t\r\n\"'“”*`"
_BLOCK = 256  # rows of the kernel made at once


def vendi(kernel: np.ndarray) -> float:  # [n, n], with ones on the diagonal
    """The effective number of different items, from 1 to n."""
    return vendi_in_place(np.array(kernel, np.float64))


def vendi_ngram(texts: Sequence[str], orders: Sequence[int] = ORDERS) -> float:
    """Vendi Score under the mean of the cosine kernels on n-gram counts."""
    return vendi_in_place(ngram_kernel(word_ids(texts), orders))


def vendi_in_place(kernel: np.ndarray) -> float:
    return _effective_rank(kernel, len(kernel))


def count_near_duplicates(kernel: np.ndarray, texts: Sequence[str]) -> int:
    """The texts that share most of their wording with an earlier one.

    In a short answer, a capital or a full stop changes most of the n-grams, but not the answer.
    """
    first: dict[str, int] = {}
    bare = (text.casefold().lstrip(_WRAPPING).rstrip(_WRAPPING + ".!。") for text in texts)
    repeats = [first.setdefault(text, i) < i for i, text in enumerate(bare)]
    return int((np.tril(kernel >= NEAR_DUPLICATE, -1).any(axis=1) | np.array(repeats)).sum())


def ngram_kernel(texts: Sequence[np.ndarray], orders: Sequence[int] = ORDERS) -> np.ndarray:
    if not 0 < len(texts) <= MAX_NGRAM_TEXTS:
        raise Undefined(f"it takes 1 to {MAX_NGRAM_TEXTS:,} texts, and got {len(texts):,}")
    kernel = np.zeros((len(texts), len(texts)))
    for n in orders:
        counts = ngram_counts(texts, n)
        counts.data /= np.repeat(np.sqrt(counts.power(2).sum(axis=1)), np.diff(counts.indptr))
        transposed = counts.T.tocsr()
        for start in range(0, len(texts), _BLOCK):
            rows = slice(start, start + _BLOCK)
            kernel[rows] += (counts[rows] @ transposed).toarray() / len(orders)
    return kernel


def vendi_embedding(vectors: np.ndarray) -> float:  # [n, width]
    """Vendi Score under the cosine kernel."""
    units = np.array(vectors, np.float64, ndmin=2)
    lengths = np.linalg.norm(units, axis=1, keepdims=True)
    if not lengths.all():
        raise Undefined("a vector is zero")
    units /= lengths
    # The two products have the same eigenvalues, but for zeros, so the smaller one serves.
    product = units @ units.T if len(units) < units.shape[1] else units.T @ units
    return _effective_rank(product, len(units))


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


def _effective_rank(symmetric: np.ndarray, trace: int) -> float:
    """The exponential of the eigenvalues' entropy. It overwrites the matrix, to spare a copy."""
    if not trace:
        raise Undefined("there are no texts")
    shares = eigvalsh(symmetric.T, overwrite_a=True) / trace  # in the order that LAPACK takes
    return float(np.exp(entr(shares[shares > 0]).sum()))
