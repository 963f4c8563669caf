"""Diversity and quality of generated text, and the studies that compare ways of decoding.

scores = score({"mine": Run("runs/a"), "theirs": frame}, reference="corpus.jsonl")
print(scores.sets["mine"]["vendi_embedding"].value)
print(vendi_ngram(["See Spot.", "See Spot run."]))
"""

from conformative_eval.metrics import Undefined
from conformative_eval.metrics.coverage import mauve, precision_recall
from conformative_eval.metrics.diversity import (
    truncated_entropy,
    vendi,
    vendi_embedding,
    vendi_ngram,
)
from conformative_eval.models.embedder import Embedder
from conformative_eval.reading import read_texts
from conformative_eval.scoring import score
from conformative_eval.scoring.options import Scoring
from conformative_eval.scoring.results import Measure, Scores
from conformative_eval.texts import Text

__all__ = [
    "Embedder",
    "Measure",
    "Scores",
    "Scoring",
    "Text",
    "Undefined",
    "mauve",
    "precision_recall",
    "read_texts",
    "score",
    "truncated_entropy",
    "vendi",
    "vendi_embedding",
    "vendi_ngram",
]
