"""Everything that a report shows. It is also the shape of report.json."""

from typing import Any

from pydantic import BaseModel

from conformative_eval.scoring.results import Measure, Scores
from conformative_eval.statistics import ALPHA, PairedTest


class Comparison(BaseModel):
    first: str  # expected to be the more diverse
    second: str
    metric: str
    test: PairedTest | None = None
    reason: str | None = None  # why there is no test

    @property
    def claim(self) -> tuple[str, str, str]:
        return self.first, self.second, self.metric

    @property
    def is_clear(self) -> bool:
        """Whether it is significant, in either direction, within its family."""
        return bool(self.test and self.test.p_holm is not None and self.test.p_holm < ALPHA)

    @property
    def is_ahead(self) -> bool:
        return bool(self.test and self.test.difference > 0)


class Findings(BaseModel):
    """Of one experiment. Each list is a family for Holm's correction."""

    title: str
    arms: list[str]
    diversity: list[Comparison]
    length_matched: list[Comparison]
    quality: list[Comparison]


class Results(BaseModel):
    title: str
    description: str
    version: str
    seeds: list[int]
    scores: Scores
    length_matched: Scores | None
    experiments: dict[str, Findings]
    gap_closed: dict[str, dict[str, Measure]]  # by arm, then by metric
    settings: dict[str, dict[str, Any]]  # by arm: what was sent, and what served it
