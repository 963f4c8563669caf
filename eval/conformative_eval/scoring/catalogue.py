"""Every metric by name, and how it is taken from a set of texts. `meanings.toml` explains each."""

from collections.abc import Callable
from functools import partial

import numpy as np

from conformative_eval.metrics import Undefined, coverage, diversity, ngrams
from conformative_eval.metrics.refusal import is_refusal
from conformative_eval.models.likelihood import likelihood
from conformative_eval.scoring.design import num_words
from conformative_eval.scoring.results import Measure
from conformative_eval.scoring.subject import Subject, per_text
from conformative_eval.texts import Text

PAPER_PER_PROMPT = ("vendi_ngram", "vendi_embedding", "truncated_entropy")
PAPER_ACROSS_PROMPTS = ("precision", "recall", "mauve")
JUDGED = ("distinct_usable", "usable", "judge")
QUALITY = ("usable", "likelihood", "judge", "relevance", "repetition", "ended", "precision")
EMBEDDED = {*PAPER_PER_PROMPT[1:], *PAPER_ACROSS_PROMPTS, "relevance", "corpus_vendi_embedding"}


def _of_groups(take: Callable[[np.ndarray], float], s: Subject) -> Measure:
    return Measure.mean_of(s.context.design.grouped, [take(s.vectors[rows]) for rows in s.groups()])


def _of_texts(take: Callable[[Text], float], s: Subject) -> Measure:
    return per_text(s.texts, [take(text) for text in s.texts])


def _truncated_entropy(s: Subject) -> Measure:
    return _of_groups(partial(diversity.truncated_entropy, rank=s.context.entropy_rank), s)


def _precision(s: Subject) -> Measure:
    real = s.context.reference_vectors
    rows = s.draw(len(real))
    return per_text([s.texts[row] for row in rows], coverage.covered(s.vectors[rows], by=real))


def _recall(s: Subject) -> Measure:
    real = s.context.reference_vectors
    return per_text(s.context.reference, coverage.covered(real, by=s.vectors[s.draw(len(real))]))


def _mauve(s: Subject) -> Measure:
    values = s.mauve.result()
    return Measure(value=float(np.mean(values)), spread=float(np.std(values, ddof=1)))


def _likelihood(s: Subject) -> Measure:
    if not (model := s.context.options.reference_model):
        raise Undefined("no reference model is named")
    return per_text(texts := s.quality_sample(), likelihood(model, texts))


def _judge(s: Subject) -> Measure:
    ratings = s.context.judge.rate(texts := s.quality_sample())
    if (num_unrated := np.isnan(ratings).sum()) > len(texts) / 10:
        raise Undefined(f"the judge gave no rating for {num_unrated} of {len(texts)} texts")
    return per_text(texts, ratings)


def _distinct_usable(s: Subject) -> Measure:
    counts = [np.nan if np.isnan(row[0]) else len(set(row) - {0}) for row in s.labels]
    return Measure.mean_of(s.context.design.grouped, counts)


def _usable(s: Subject) -> Measure:
    return Measure.mean_of(s.context.design.grouped, np.sign(s.labels).mean(axis=1))


def _relevance(s: Subject) -> Measure:
    s.require_prompts()
    prompts = [prompt for prompt in s.rows if prompt]
    cosines = np.full(len(s.texts), np.nan)
    for prompt, asked in zip(prompts, s.context.embed(prompts) if prompts else (), strict=True):
        replies = s.vectors[s.rows[prompt]]
        lengths = np.linalg.norm(replies, axis=1) * np.linalg.norm(asked)
        cosines[s.rows[prompt]] = replies @ asked / lengths
    return per_text(s.texts, cosines)


def _repetition(s: Subject) -> Measure:
    return per_text(s.texts, [ngrams.repetition(words) for words in s.words])


def _ended(s: Subject) -> Measure:
    if any(text.ended is None for text in s.texts):
        raise Undefined("some texts have no finish_reason, or an unknown one")
    return _of_texts(lambda text: bool(text.ended), s)


def _empty(s: Subject) -> Measure:
    return per_text(s.with_empty, [not text.text.strip() for text in s.with_empty])


def _duplicates(s: Subject) -> Measure:
    first: dict[str, int] = {}
    again = [first.setdefault(text.text.strip(), row) != row for row, text in enumerate(s.texts)]
    return per_text(s.texts, again)


def _compression_ratio(s: Subject) -> Measure:
    return Measure(value=ngrams.compression_ratio(s.texts[row].text for row in s.corpus_rows))


def _distinct(s: Subject, n: int) -> Measure:
    return Measure(value=ngrams.distinct(s.words_of(s.corpus_rows), n))


def _corpus_vendi_ngram(s: Subject) -> Measure:
    return Measure(value=diversity.vendi_in_place(s.kernel_of(s.corpus_rows)))


def _corpus_vendi_embedding(s: Subject) -> Measure:
    return Measure(value=diversity.vendi_embedding(s.vectors[s.corpus_rows]))


METRICS: dict[str, Callable[[Subject], Measure]] = {  # each may raise `Undefined`
    "distinct_usable": _distinct_usable,
    "usable": _usable,
    "near_duplicates": lambda s: s.wording["near_duplicates"],
    "vendi_ngram": lambda s: s.wording["vendi_ngram"],
    "vendi_embedding": partial(_of_groups, diversity.vendi_embedding),
    "truncated_entropy": _truncated_entropy,
    "precision": _precision,
    "recall": _recall,
    "mauve": _mauve,
    "likelihood": _likelihood,
    "judge": _judge,
    "relevance": _relevance,
    "repetition": _repetition,
    "ended": _ended,
    "refusals": partial(_of_texts, lambda t: is_refusal(t.text)),
    "length": partial(_of_texts, num_words),
    "empty": _empty,
    "duplicates": _duplicates,
    "compression_ratio": _compression_ratio,
    **{f"distinct_{n}": partial(_distinct, n=n) for n in (1, 2, 3)},
    "corpus_vendi_ngram": _corpus_vendi_ngram,
    "corpus_vendi_embedding": _corpus_vendi_embedding,
}
