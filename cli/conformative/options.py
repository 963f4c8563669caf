"""What a request may ask of a pair: the contract between the server and its clients."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, ValidationError

from conformative.validation import Table, first_problem

# vLLM's request schema turns a boolean in `vllm_xargs` into 0 or 1.
Switch = Annotated[bool, BeforeValidator(lambda v: bool(v) if v in (0, 1) else v)]
Gamma = Annotated[float, Field(ge=0, le=1)]
Mass = Annotated[float, Field(gt=0, le=1)]

SUFFIXES = ("instruct", "diverse", "base")  # of a pair's other model names, as in NAME:base
# The model name NAME:diverse. docs/diverse.md says how it was chosen.
DIVERSE = {"gamma": 1.0, "spread": 1.0}
# Other servers have these options too, and their clients send them in several spellings.
SHARED = {"truncate", "typical_p", "xtc_probability", "xtc_threshold"}
XTC_THRESHOLD = 0.1  # SillyTavern's default
MAX_AVOIDED = 1024  # texts that one request is compared with


class Options(Table, strict=True):
    gamma: Gamma = Field(
        default=0.5,
        description="Weight of the instruct model: 1 is ordinary sampling, lower is more diverse.",
    )
    spread: float = Field(
        default=0.0,
        ge=0,
        le=1,
        description="How many spare samples to begin, so as to keep those that differ most.",
    )
    group: str | None = Field(
        default=None,
        min_length=1,
        max_length=256,
        description="With spread, differ from a caller's earlier replies in this group too.",
    )
    avoid: list[str] = Field(
        default=[],
        max_length=MAX_AVOIDED,
        exclude=True,
        description="With spread, differ from these texts too.",
    )
    control_tokens: Literal["keep", "mix"] = Field(
        default="keep",
        description="Whether stop tokens and markers keep the instruct model's probability.",
    )
    truncate: Switch = Field(
        default=True,
        description="Give a request that truncates nothing the server's default top-p.",
    )
    mix_before_truncation: Switch = Field(
        default=False,
        description="Mix over the whole vocabulary, then truncate the mixture.",
    )
    base_context: Literal["plain", "same"] = Field(
        default="plain",
        description="Whether the base reads chat markers as line breaks or as they are.",
    )
    typical_p: Mass = Field(
        default=1.0,
        description="Typical sampling: keep this much mass, nearest to the entropy first.",
    )
    xtc_probability: float = Field(
        default=0.0,
        ge=0,
        le=1,
        description="XTC: how often to drop the likeliest tokens, down to the threshold's last.",
    )
    xtc_threshold: float | None = Field(
        default=None,
        ge=0,
        le=1,
        description=f"XTC: the probability that marks a token as likely (default {XTC_THRESHOLD}).",
    )
    mix_reasoning: Switch = Field(
        default=False,
        description="Mix inside the model's reasoning and tool calls too.",
    )
    base_only: Switch = Field(
        default=False,
        description="Sample the base model alone. The operator must allow it.",
    )
    base_prompt: str | None = Field(
        default=None,
        min_length=1,
        description="Text that the base reads in place of the prompt. The operator must allow it.",
    )


class OptionError(ValueError):
    """A request's option cannot be honoured. The message names it, and so does `field`."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field}: {problem}")
        self.field = field

    @classmethod
    def first_of(cls, error: ValidationError) -> "OptionError":
        field, problem = first_problem(error)
        return cls(field or error.title, problem)
