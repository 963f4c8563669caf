"""Word tokens, and what can be counted from them."""

import re
import zlib
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import chain

import numpy as np
from scipy.sparse import csr_array

from conformative_eval.words import spaced

_PAD = 0
# No rule of NLTK's looks across such a space, so the pieces can be tokenised once and remembered.
# Guarded by test_word_ids_are_nltks_tokens.
_PLAIN_SPACE = re.compile(r" (?<=[\w,] )(?=\w)")


def word_ids(texts: Iterable[str]) -> list[np.ndarray]:
    """NLTK's word tokens with their case kept, as ids that hold across these texts."""
    from nltk.tokenize import NLTKWordTokenizer, PunktSentenceTokenizer

    # Untrained, Punkt needs no download.
    sentences, words = PunktSentenceTokenizer().tokenize, NLTKWordTokenizer().tokenize
    ids = {"": _PAD}

    @lru_cache(2**18)
    def ids_of(piece: str) -> list[int]:
        return [ids.setdefault(word, len(ids)) for word in words(piece)]

    def pieces(text: str) -> Iterable[str]:
        return chain.from_iterable(map(_PLAIN_SPACE.split, sentences(spaced(text))))

    return [np.fromiter(chain.from_iterable(map(ids_of, pieces(t))), np.int32) for t in texts]


def ngram_counts(texts: Sequence[np.ndarray], n: int) -> csr_array:  # [num_texts, num_ngrams]
    """A text shorter than `n` is its own one n-gram, so that it is still like itself."""
    padded = [np.append(t, [_PAD] * (n - len(t))) if len(t) < n else t for t in texts]
    owners = np.repeat(np.arange(len(texts)), [len(text) for text in padded])
    words = np.concatenate(padded).astype(np.int64)
    ngrams = words
    for shift in range(1, n):  # numbering the pairs afresh at each step keeps the ids small
        pairs = ngrams[:-1] * (words.max() + 1) + words[shift:]
        ngrams = np.unique(pairs, return_inverse=True)[1]
    inside = owners[: len(ngrams)] == owners[n - 1 :]
    return csr_array((np.ones(inside.sum()), (owners[n - 1 :][inside], ngrams[inside])))


def distinct(texts: Sequence[np.ndarray], n: int) -> float:
    """Different n-grams as a share of all n-grams."""
    totals = ngram_counts(texts, n).sum(axis=0)
    return float(np.count_nonzero(totals) / totals.sum())


def repetition(text: np.ndarray, n: int = 4) -> float:
    """The share of a text's n-grams that it has already used."""
    words = text.tolist()
    ngrams = list(zip(*(words[shift:] for shift in range(n)), strict=False))
    return 1 - len(set(ngrams)) / len(ngrams) if ngrams else 0.0


def compression_ratio(texts: Iterable[str]) -> float:
    """Size over deflated size. Texts that repeat each other score high."""
    content = "\n".join(texts).encode()
    return len(content) / len(zlib.compress(content))
