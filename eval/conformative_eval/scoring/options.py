"""What to measure, and with which models."""

from pydantic import Field

from conformative.validation import Table
from conformative_eval.models.embedder import JINA


class Scoring(Table):
    metrics: tuple[str, ...] = ()  # by default, all
    embedder: str = JINA
    embedder_url: str | None = None
    embedder_window: int | None = Field(default=None, ge=8)
    entropy_rank: int | None = Field(default=None, ge=1)  # by default 20, or less for small groups
    reference_model: str | None = None  # gives `likelihood`
    judge_url: str | None = None  # gives `judge`
    judge_model: str | None = None
    quality_samples: int | None = Field(default=None, ge=1)  # of a prompt, for those two metrics

    def of(self, *metrics: str) -> Scoring:
        return self.model_copy(update={"metrics": tuple(dict.fromkeys(metrics))})
