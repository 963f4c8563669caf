"""The operator's settings for a pair, and how they travel inside vLLM's configuration."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

from pydantic import Field, ValidationError, model_validator

from conformative.options import Gamma, Mass, OptionError, Options
from conformative.validation import Table
from conformative_server.pair.checkpoint import Checkpoint

if TYPE_CHECKING:
    from vllm.config import ModelConfig

ARCHITECTURE = "ConformativeForCausalLM"
NO_BASE = "none"
DEFAULT_INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"


def is_pair(config: "ModelConfig") -> bool:
    return ARCHITECTURE in config.architectures


class PairConfig(Table):
    base: str  # or NO_BASE, to serve the instruct model with all but mixing
    base_revision: str | None = None
    base_quantization: str | None = None
    defaults: Options = Options()
    top_p: Mass = 0.95  # for requests that truncate nothing
    min_gamma: Gamma = 0.0
    expose_base: bool = False
    aliases: dict[str, dict[str, Any]] = Field(default={})  # model name -> what it implies

    @model_validator(mode="after")
    def _defaults_and_aliases_are_allowed(self) -> Self:
        if self.expose_base and not self.has_base:
            raise ValueError("--expose-base needs a base model")
        self.resolve(self.defaults.model_dump(exclude_unset=True))
        for name, options in self.aliases.items():
            if unknown := options.keys() - Options.model_fields.keys():
                known = ", ".join(Options.model_fields)
                raise ValueError(f"alias {name}: no option {min(unknown)} (there are: {known})")
            self.resolve(options)
        return self

    @property
    def has_base(self) -> bool:
        return self.base.lower() != NO_BASE

    def checkpoints(
        self, instruct: str, revision: str | None = None, token: str | bool | None = None
    ) -> list[Checkpoint]:
        base = Checkpoint("base", self.base, self.base_revision, token)
        return [Checkpoint("instruct", instruct, revision, token), *[base] * self.has_base]

    def hf_overrides(self) -> dict[str, Any]:
        """The value of vLLM's `--hf-overrides` that turns an instruct model into this pair."""
        settings = self.model_dump(mode="json", exclude_defaults=True)
        return {"architectures": [ARCHITECTURE], "conformative": settings}

    def resolve(self, requested: Mapping[str, Any]) -> Options:
        """The options that take effect for a request. Raises `OptionError`.

        Keys that are not ours belong to vLLM or other plugins. None means "not set".
        """
        ours = {k: v for k in Options.model_fields if (v := requested.get(k)) is not None}
        defaults = dict(self.defaults) | ({} if self.has_base else {"gamma": 1.0})
        try:
            options = Options.model_validate(defaults | ours)
        except ValidationError as error:
            raise OptionError.first_of(error) from None
        for field in "base_only", "base_prompt":
            if getattr(options, field) and not self.expose_base:
                raise OptionError(field, "the server was started without --expose-base")
        if options.gamma < self.min_gamma:
            raise OptionError(
                "gamma", f"this server allows no less than {self.min_gamma}, got {options.gamma}"
            )
        if options.gamma < 1 and not self.has_base:
            raise OptionError("gamma", f"this server has no base to mix in, got {options.gamma}")
        for field in "spread", "xtc_probability":  # Each would favour the rare reply to a refusal.
            if getattr(options, field) and self.min_gamma:
                raise OptionError(field, "the server was started with --min-gamma")
        return options
