"""Published reference values, and slow obvious versions of the fast code."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
from nltk.tokenize import NLTKWordTokenizer, PunktSentenceTokenizer
from pytest import approx
from scipy.spatial.distance import cdist
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.metrics.pairwise import cosine_similarity
from vendi_score.vendi import score_K

from conformative_eval import (
    Undefined,
    mauve,
    precision_recall,
    truncated_entropy,
    vendi,
    vendi_embedding,
    vendi_ngram,
)
from conformative_eval.metrics import ngrams
from conformative_eval.metrics.coverage import covered
from conformative_eval.metrics.refusal import is_refusal
from tests.eval.fakes import prose

STORIES = Path(__file__).parents[3] / "shared/data/wp_8prompts.jsonl"


def test_vendi_of_a_kernel():
    assert vendi(np.array([[1, 0.9, 0], [0.9, 1, 0], [0, 0, 1]])) == approx(2.1573004834)


def test_ngram_vendi_of_the_packages_own_example():
    texts = ["Look, Jane.", "See Spot.", "See Spot run.", "Run, Spot, run.", "Jane sees Spot run."]
    assert vendi_ngram(texts, orders=(1, 2)) == approx(3.9065744661)


@pytest.mark.skipif(not STORIES.exists(), reason="needs a copy of WritingPrompts")
def test_ngram_vendi_of_human_stories():
    stories = [json.loads(line)["story"] for line in STORIES.read_bytes().splitlines()[:50]]
    assert vendi_ngram([s.replace("<newline>", " ") for s in stories]) == approx(34.10, rel=1e-3)
    assert vendi_ngram(stories) == approx(11.69, rel=1e-3)


def test_word_ids_are_nltks_tokens():
    rng = random.Random(0)
    parts = [
        *" " * 9,
        *"\n.,,:'\"()?-1\u2019",
        "''",
        "a",
        "Mr",
        "wanna",
        "cannot",
        "n't",
        "'s",
        "It",
    ]
    texts = ["".join(rng.choices(parts, k=25)) for _ in range(1500)]
    sentences, words = PunktSentenceTokenizer().tokenize, NLTKWordTokenizer().tokenize
    ids = {"": 0}
    for text, fast in zip(texts, ngrams.word_ids(texts), strict=True):
        slow = [ids.setdefault(word, len(ids)) for s in sentences(text) for word in words(s)]
        assert fast.tolist() == slow, text


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # of SciPy's names in vendi-score
def test_ngram_vendi_agrees_with_scikit_learns_counts():
    texts = [prose(seed, vocabulary=4, length=4 + seed % 15) for seed in range(300)]
    counts = (CountVectorizer(ngram_range=(n, n)).fit_transform(texts) for n in (1, 2, 3, 4))
    kernel = np.mean([cosine_similarity(matrix) for matrix in counts], axis=0)
    assert vendi_ngram(texts) == approx(score_K(kernel))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("shape", [(6, 40), (40, 6)])
def test_embedding_vendi_agrees_with_the_authors_package(shape):
    vectors = np.random.RandomState(0).randn(*shape) + 1
    assert vendi_embedding(vectors) == approx(score_K(cosine_similarity(vectors)))


@pytest.mark.parametrize(
    ("stem", "endings"),
    [
        ("老师在黑板上写下今天的题目然后转身", "走笑问看"),
        ("ねこがやねのうえでひるねをしてい", "るたてよ"),
    ],
)
def test_a_script_without_spaces_scores_like_its_characters_with_spaces(stem, endings):
    texts = [stem + ending for ending in endings]
    in_letters = [" ".join(f"w{ord(character)}" for character in text) for text in texts]
    assert vendi_ngram(texts) == approx(vendi_ngram(in_letters))
    assert vendi_ngram(texts) < 1.4


@pytest.mark.parametrize(
    ("texts", "expected"),
    [(["Yes"] * 5, 1), (["Yes", "No", "yes"], 3), (["one"], 1), (["", ""], 1)],
)
def test_texts_shorter_than_an_ngram_count_properly(texts, expected):
    assert vendi_ngram(texts) == approx(expected)


def test_embedding_vendi_ignores_length():
    assert vendi_embedding(np.array([[1, 0], [5, 0], [0, 2], [0, 0.1]])) == approx(2)


def test_truncated_entropy():
    vectors = np.random.RandomState(0).randn(50, 1024)
    assert truncated_entropy(vectors) == approx(60.668, abs=1e-3)
    assert truncated_entropy(vectors, 49) == approx(143.236, abs=1e-3)
    with pytest.raises(Undefined, match="needs more than 50"):
        truncated_entropy(vectors, 50)
    with pytest.raises(Undefined, match="fewer than K = 20"):
        truncated_entropy(np.tile(vectors[:10].astype(np.float32), (5, 1)))


def test_precision_and_recall():
    rng = np.random.RandomState(0)
    assert precision_recall(rng.randn(200, 16), rng.randn(200, 16) + 0.5) == (0.565, 0.625)


def test_duplicates_lie_on_the_boundary_and_count():
    vectors = np.repeat(np.random.RandomState(0).randn(30, 384).astype(np.float32), 5, axis=0)
    assert precision_recall(vectors, vectors) == (1, 1)
    assert precision_recall(vectors, vectors + 0.001) == (0, 0)


def test_coverage_in_blocks_agrees_with_all_distances():
    rng = np.random.RandomState(1)
    points, others = rng.randn(700, 8) * 1.3, rng.randn(600, 8)
    radii = np.sort(cdist(others, others))[:, 3]
    assert (covered(points, others) == (cdist(points, others) <= radii).any(axis=1)).all()


def test_mauve_of_separated_and_of_equal_sets():
    real, generated = np.random.RandomState(0).randn(2, 100, 16)
    assert mauve(real + 50, generated - 50) == approx([0.0040720963] * 3)
    assert mauve(real, real) == approx([1] * 3)


def test_surface_measures():
    looping, fresh = ngrams.word_ids(["a b a b a b a b", "a b c d e"])
    assert (ngrams.repetition(looping), ngrams.repetition(fresh)) == (approx(3 / 5), 0)
    assert ngrams.distinct([looping, fresh], 1) == approx(5 / 13)
    assert ngrams.distinct([looping, fresh], 2) == approx(5 / 11)
    varied = [prose(seed) for seed in range(50)]
    assert ngrams.compression_ratio(varied[:1] * 50) > 5 * ngrams.compression_ratio(varied)


def test_refusals():
    assert is_refusal("I'm sorry, but I can\u2019t help with that.")
    assert is_refusal("As an AI, I am unable to provide this.")
    assert not is_refusal("I can't help but smile. I'm sorry, Mum.")
