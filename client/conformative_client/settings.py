"""How to sample, and how to reach the server."""

from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from conformative import UserError

Format = Literal["chat", "completion"]


class _Options(BaseModel):
    """Frozen and checked once; an unknown key or a bad value is a `UserError`."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            problems = (f"{e['loc'][0]} = {e['input']!r}: {e['msg']}." for e in error.errors())
            raise UserError(" ".join(problems)) from None


class Settings(_Options):
    """Everything that decides a sample's text. A run cannot resume under other settings."""

    model: str | None = None  # by default the server's own
    format: Format = "chat"
    template: str = "{prompt}"  # "paper", or text with {prompt}, {incipit} and {any_column}
    system: str | None = None
    gamma: float | None = Field(default=None, ge=0, le=1)  # by default the model name's own
    temperature: float = Field(default=1.0, ge=0)
    top_p: float = Field(default=0.95, gt=0, le=1)
    max_tokens: int = Field(default=500, ge=1)
    seed: int = 0
    extra_body: dict[str, Any] = {}  # other request fields; None leaves a field out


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
