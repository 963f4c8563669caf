"""What to measure, and with which models."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from conformative import UserError
from conformative_eval.models.embedder import JINA


class Table(BaseModel):
    """Frozen and checked once. An unknown key is an error."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def parse(cls, values: dict[str, Any], place: str) -> Self:
        """Raises `UserError` naming the first bad key."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            first = error.errors()[0]
            problem = first["msg"].removeprefix("Value error, ")
            if first["type"] == "extra_forbidden":
                problem = "no such key"
            key = ".".join(map(str, first["loc"]))
            raise UserError(f"{place}: {key and f'{key}: '}{problem}.") from None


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
