"""pydantic's complaints, as one line for a user."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from conformative import UserError


class Table(BaseModel):
    """Settings that are frozen and checked once. An unknown key is an error."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def parse(cls, values: dict[str, Any], place: str | None = None) -> Self:
        """Raises `UserError` naming the first bad key."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise UserError(f"{place}: {describe(error)}." if place else describe(error)) from None


def first_problem(error: ValidationError) -> tuple[str, str]:
    """The first bad field, which is empty if the whole is at fault, and what is wrong with it."""
    first = error.errors()[0]
    field, problem = ".".join(map(str, first["loc"])), first["msg"].removeprefix("Value error, ")
    if first["type"] == "extra_forbidden":
        problem = "no such key"
    elif field and first["type"] not in ("missing", "value_error"):
        problem += f", got {first['input']!r:.60}"
    return field, problem


def describe(error: ValidationError) -> str:
    return ": ".join(filter(None, first_problem(error)))
