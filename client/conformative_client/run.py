"""A run folder's contents, and how to read them. Reading is safe while a run goes on."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from conformative import UserError
from conformative.validation import describe
from conformative_client.settings import OPTIONS, Settings, Shard

if TYPE_CHECKING:
    from pandas import DataFrame

MANIFEST, SAMPLES, FAILURES = "manifest.json", "samples.jsonl", "failures.jsonl"

_DIGITS = re.compile(r"\d+")


class Sample(BaseModel):
    """One line of `samples.jsonl`. The input's other columns follow these fields."""

    model_config = ConfigDict(frozen=True, extra="allow")

    prompt_id: str
    index: int  # from 0, within its prompt
    prompt: str  # as in the input, before any template
    incipit: str
    text: str  # the whole reply: the incipit, then the model's continuation
    reasoning: str | None = None
    finish_reason: str
    prompt_tokens: int | None = None  # None when the server does not say
    completion_tokens: int | None = None
    seed: int | None  # None when the request was sent without one

    @property
    def continuation(self) -> str:
        """The part of `text` that the model wrote."""
        return self.text[len(self.incipit) :]

    @property
    def columns(self) -> dict[str, Any]:
        return self.model_extra or {}


class Failure(BaseModel):
    """One line of `failures.jsonl`: a sample that a run gave up on."""

    prompt_id: str
    index: int
    error: str


class ServedModel(BaseModel):
    """What the server says of the model, less what changes at each start."""

    id: str
    root: str | None = None  # the checkpoint behind the name, which vLLM reports
    conformative: dict[str, Any] | None = None  # the pair and its options; None on other servers

    @property
    def settings(self) -> dict[str, Any]:
        """The options that the name implies."""
        return (self.conformative or {}).get("settings", {})


class Manifest(BaseModel):
    format_version: Literal[1] = 1
    client_version: str
    model: ServedModel
    settings: Settings  # with the model, gamma and seed that were used
    input_sha256: str
    num_prompts: int  # in this shard
    shard: Shard
    n: int  # as last asked for; an earlier, larger n leaves more samples than this

    def differences(self, other: "Manifest", but: str = "") -> list[str]:
        """Why `other`'s samples would not belong with these, whatever their shards."""
        ours, theirs = self._identity(), other._identity()
        return [
            f"{name} was {_shown(ours, name)}, now {_shown(theirs, name)}"
            for name in ours | theirs
            if name != but and ours.get(name, ...) != theirs.get(name, ...)
        ]

    def _identity(self) -> dict[str, Any]:
        settings = self.settings.model_dump(exclude={"extra_body", *OPTIONS})
        options, pair = self.settings.options, dict(self.model.conformative or {})
        # An option that is off is as good as one that the server lacks.
        defaults = {name: value for name, value in pair.pop("settings", {}).items() if value}
        # Whoever asked for the server's own top-p, it counts only where nothing else truncates.
        truncate = options.pop("truncate", defaults.pop("truncate", False))
        # The server has no say in what each request names.
        pair |= {k: v for k, v in defaults.items() if k != "gamma" and options.get(k) is None}
        return {
            **settings,
            **{
                name if name in OPTIONS else f"the extra body's {name}": options[name]
                for name in options
            },
            **({} if self.settings.truncates else {"truncate": bool(truncate)}),
            "the served checkpoint": self.model.root,
            **{f"the server's {name}": value for name, value in pair.items()},
            "the prompts' hash": self.input_sha256[:16],
        }


class Run:
    """A folder that `generate` wrote or is writing."""

    def __init__(self, path: Path | str) -> None:
        self.path = Path(path)

    @property
    def is_begun(self) -> bool:
        return (self.path / MANIFEST).exists()

    @property
    def manifest(self) -> Manifest:
        path = self.path / MANIFEST
        if not path.is_file():
            raise UserError(f"{self.path}: not a run folder, since it has no {MANIFEST}.")
        try:
            return Manifest.model_validate_json(path.read_bytes())
        except (ValidationError, UserError) as error:
            cause = describe(error) if isinstance(error, ValidationError) else error
            raise UserError(f"{path}: damaged, or from a newer version ({cause}).") from None

    def samples(self) -> Iterator[Sample]:
        """Stream the samples in the order that they arrived."""
        return (sample for _, sample in self.located_samples())

    def located_samples(self) -> Iterator[tuple[int, Sample]]:
        """`samples`, each with the offset in bytes of its line."""
        return self._lines(SAMPLES, Sample)

    def to_pandas(self) -> "DataFrame":
        """A row for each sample, with the input's columns, sorted by prompt and index."""
        from pandas import DataFrame

        samples = sorted(self.samples(), key=lambda s: (id_order(s.prompt_id), s.index))
        rows = [sample.model_dump() for sample in samples]
        return DataFrame(rows, columns=None if rows else list(Sample.model_fields))

    def num_missing(self) -> int:
        """Of the samples last asked for, those that failed or are yet to come."""
        manifest = self.manifest
        num_stored = sum(sample.index < manifest.n for sample in self.samples())
        return manifest.num_prompts * manifest.n - num_stored

    def failures(self) -> list[Failure]:
        """The latest failure of each sample that no later run has made good."""
        latest = {(f.prompt_id, f.index): f for _, f in self._lines(FAILURES, Failure)}
        for sample in self.samples() if latest else ():
            latest.pop((sample.prompt_id, sample.index), None)
        return list(latest.values())

    def _lines[Line: BaseModel](self, name: str, kind: type[Line]) -> Iterator[tuple[int, Line]]:
        path = self.path / name
        if not path.exists():
            return
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                # A line without its end is a write in progress, or one that a kill cut short.
                if not line.endswith(b"\n"):
                    return
                try:
                    if line.strip():
                        yield file.tell() - len(line), kind.model_validate_json(line)
                except ValidationError as error:
                    raise UserError(
                        f"{path}:{number}: damaged ({describe(error)}). "
                        "Delete the line, and the next run makes that sample again."
                    ) from None


class IncompleteRun(UserError):
    """Some samples are missing. Those that arrived are in `run`, and the same call resumes."""

    def __init__(self, message: str, run: Run) -> None:
        super().__init__(message)
        self.run = run


def id_order(prompt_id: str) -> str:
    """Sorts "q9" before "q10"."""
    padded = _DIGITS.sub(lambda digits: digits[0].zfill(12), prompt_id)
    return f"{padded}\0{prompt_id}"


def _shown(values: dict[str, Any], name: str) -> str:
    return json.dumps(values[name], ensure_ascii=False) if name in values else "unset"
