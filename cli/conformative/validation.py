"""pydantic's complaints, as one line for a user."""

from pydantic import ValidationError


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
