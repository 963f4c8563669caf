"""What a study file may say."""

from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from conformative import UserError
from conformative.validation import Table
from conformative_client import Settings
from conformative_client.commands.options import TEXT_READING
from conformative_client.prompts import LastReply
from conformative_client.settings import OPTIONS
from conformative_eval.scoring.options import Scoring

HUMAN = "human"  # the references, when there are enough of them to score like an arm

_Name = Annotated[str, Field(pattern=r"^\w", max_length=120)]


class Data(Table):
    path: str | None = None  # a file or data set; `incipit` and `story` columns are optional
    prompt_field: str = "prompt"
    last_reply: LastReply | None = None
    split: str | None = None
    n: int = Field(default=1, ge=1)  # samples for each row
    tokenizer: str | None = None  # cuts the stories to the budget; by default the model's own


class Pair(Table):
    instruct: str | None = None  # may be left out when a URL is given
    base: str | None = None
    serve: tuple[str, ...] = ()  # further arguments of `conformative serve`

    def with_flags(self, *flags: str) -> Self:
        return self.model_copy(update={"serve": (*self.serve, *flags)})


class Arm(Table):
    """Any other key is a field of the client's `Settings`, and beats `[sampling]`.

    `model` is "pair" (the default), "instruct", "diverse", "base", or a listed name.
    """

    file: str | None = None  # texts made elsewhere: a file, a data set or a run folder
    prompt_field: str = "prompt"  # this and the next two say how to read `file`
    text_field: str | None = None
    split: str | None = None
    instruct: str | None = None  # another checkpoint than the study's
    base: str | None = None
    serve: tuple[str, ...] = ()  # arguments of `conformative serve`, after the study's
    sampling: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _gather_sampling(cls, values: Any) -> Any:
        if not isinstance(values, dict) or "sampling" in values:
            return values
        own = {key: value for key, value in values.items() if key in cls.model_fields}
        return own | {"sampling": {key: values[key] for key in values if key not in own}}


class Experiment(Table):
    """One figure, and one family of tests."""

    title: str
    arms: tuple[str, ...] = ()  # by default, those that are compared
    comparisons: tuple[Annotated[str, Field(pattern=r"^.+ > .+$")], ...] = ()

    @property
    def pairs(self) -> list[tuple[str, str]]:
        """For each comparison, the arm that should be more diverse and then the other."""
        parts = (text.partition(" > ") for text in self.comparisons)
        return [(first.strip(), second.strip()) for first, _, second in parts]

    @property
    def shown(self) -> list[str]:
        return list(dict.fromkeys([*self.arms, *(arm for pair in self.pairs for arm in pair)]))


class Gap(Table):
    base: str
    instruct: str


class Study(Table):
    title: str = "Study"
    description: str = ""
    seeds: tuple[int, ...] = Field(default=(0,), min_length=1)
    match_length: bool = True  # also score the arms cut to equal lengths
    data: Data = Data()
    pair: Pair = Pair()
    sampling: dict[str, Any] = Field(default_factory=dict)
    arms: dict[_Name, Arm] = Field(min_length=1)
    experiments: dict[str, Experiment] = Field(default_factory=dict)
    gap: Gap | None = None
    scoring: Scoring = Scoring()

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if HUMAN in self.arms:
            raise ValueError(f'the name "{HUMAN}" is kept for the references. Rename that arm')
        if len(set(self.seeds)) < len(self.seeds):
            raise ValueError("seeds: one is there twice")
        named = [arm for experiment in self.experiments.values() for arm in experiment.shown]
        for name in named + ([self.gap.base, self.gap.instruct] if self.gap else []):
            if name not in (*self.arms, HUMAN):
                raise ValueError(f'there is no arm "{name}" (there are: {", ".join(self.arms)})')
        for name, arm in self.arms.items():
            keys = self.sampling | arm.sampling
            if arm.file and (arm.sampling or arm.instruct or arm.base or arm.serve):
                raise ValueError(f"arms.{name}: an arm with a file takes no other key")
            if not arm.file and (keys_of_file := arm.model_fields_set & set(TEXT_READING)):
                raise ValueError(f"arms.{name}: {min(keys_of_file)} needs a file. See [data]")
            if "seed" in keys:
                raise ValueError("seeds are set for the whole study, as in seeds = [0, 1]")
            if unknown := keys.keys() - Settings.model_fields.keys():
                raise ValueError(
                    f"arms.{name}: no key {min(unknown)}. Any other request field goes in the "
                    f"extra body, as in extra_body.{min(unknown)} = ..."
                )
            try:
                self.settings_of(name)
            except UserError as error:
                raise ValueError(f"arms.{name}: {str(error).rstrip('.')}") from None
        return self

    def settings_of(self, arm: str, seed: int = 0) -> Settings:
        return Settings(**merged(self.sampling, self.arms[arm].sampling), seed=seed)

    def pair_of(self, arm: str) -> Pair:
        own = self.arms[arm].model_dump(include={"instruct", "base"}, exclude_none=True)
        return self.pair.model_copy(update=own).with_flags(*self.arms[arm].serve)


def merged(under: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    """Tables are merged key by key, and any other value is replaced."""
    under, over = _lifted(under), _lifted(over)
    tables = {
        key: merged(under[key], value)
        for key, value in over.items()
        if isinstance(value, dict) and isinstance(under.get(key), dict)
    }
    return under | over | tables


def _lifted(table: dict[str, Any]) -> dict[str, Any]:
    """An option may be a key or sit in the extra body, and either spelling replaces the other."""
    if not isinstance(extra := table.get("extra_body"), dict):
        return table
    own = {k: v for k, v in extra.items() if k in OPTIONS and v is not None and k not in table}
    return table | own | {"extra_body": {k: v for k, v in extra.items() if k not in own}}
