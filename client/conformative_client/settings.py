"""How to sample, and how to reach the server."""

from typing import Any, Literal, NamedTuple

from pydantic import Field, ValidationError, model_serializer

from conformative import UserError
from conformative.validation import Table, describe

Format = Literal["chat", "completion"]


class _Options(Table):
    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise UserError(f"{describe(error)}.") from None


class RequestOptions(_Options):
    """Fields that go into each request as they are. One that is None is left to the server."""

    spread: float | None = Field(default=None, ge=0, le=1)
    group: str | None = Field(default=None, min_length=1)
    avoid: list[str] | None = None
    control_tokens: Literal["keep", "mix"] | None = None
    base_context: Literal["plain", "same"] | None = None
    truncate: bool | None = None
    typical_p: float | None = Field(default=None, gt=0, le=1)
    xtc_probability: float | None = Field(default=None, ge=0, le=1)
    xtc_threshold: float | None = Field(default=None, ge=0, le=1)
    mix_before_truncation: bool | None = None
    mix_reasoning: bool | None = None
    base_only: bool | None = None
    base_prompt: str | None = Field(default=None, min_length=1)
    top_k: int | None = Field(default=None, ge=-1)
    min_p: float | None = Field(default=None, ge=0, le=1)
    presence_penalty: float | None = Field(default=None, ge=-2, le=2)
    frequency_penalty: float | None = Field(default=None, ge=-2, le=2)
    repetition_penalty: float | None = Field(default=None, gt=0)
    stop: list[str] | str | None = None

    @model_serializer(mode="wrap")
    def _without_unset(self, dump: Any) -> dict[str, Any]:
        return {k: v for k, v in dump(self).items() if v is not None or k not in OPTIONS}


OPTIONS = tuple(RequestOptions.model_fields)


class Settings(RequestOptions):
    """Everything that decides a sample's text. A run cannot resume under other settings."""

    model: str | None = None  # by default the server's own
    format: Format = "chat"
    template: str = "{prompt}"  # "paper", or text with {prompt}, {incipit} and {any_column}
    system: str | None = None
    gamma: float | None = Field(default=None, ge=0, le=1)  # by default the model name's own
    temperature: float = Field(default=1.0, ge=0)
    top_p: float = Field(default=0.95, gt=0, le=1)
    max_tokens: int = Field(default=500, ge=1)
    seed: int | None = None  # by default drawn for a new folder, which then keeps it
    extra_body: dict[str, Any] = Field(default={})  # other request fields; None leaves one out

    @property
    def options(self) -> dict[str, Any]:
        """The options that are set, whether as fields or in the extra body."""
        own = {name: value for name in OPTIONS if (value := getattr(self, name)) is not None}
        return own | self.extra_body

    @property
    def truncates(self) -> bool:
        """Whether some token is ruled out, so that a server adds no top-p of its own."""
        sent = {"top_p": self.top_p} | self.options
        cuts_mass = any(sent.get(name) not in (None, 1) for name in ("top_p", "typical_p"))
        return cuts_mass or any(sent.get(name) not in (None, 0, -1) for name in ("top_k", "min_p"))


class Server(_Options):
    """Where requests go and how hard to push. Any of it may change when a run resumes."""

    url: str = "http://127.0.0.1:8000"
    api_key_env: str = "VLLM_API_KEY"  # the name of the variable that holds the key
    concurrency: int = Field(default=256, ge=1, le=4096)  # most requests in flight
    retries: int = Field(default=10, ge=0)  # for each sample
    backoff_s: float = Field(default=1.0, ge=0)  # the first pause; it doubles up to 30 times this
    timeout_s: float = Field(default=1800.0, gt=0)  # for one reply, its time in the queue included
    wait_s: float = Field(default=0.0, ge=0)  # for a server that is still starting


class Shard(NamedTuple):
    """Every `total`th prompt, starting with prompt `number`. Both count from 1."""

    number: int = 1
    total: int = 1

    def __str__(self) -> str:
        return f"{self.number}/{self.total}"


UNSHARDED = Shard()
