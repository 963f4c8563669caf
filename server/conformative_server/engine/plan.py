"""A request's settings, resolved once. The API, admission and the sampler all read this."""

from collections.abc import Mapping
from copy import copy
from typing import Any, NamedTuple, Self

from vllm import SamplingParams

from conformative.options import OptionError, Options
from conformative_server.engine.towers import Towers

KEY = "conformative_plan"  # in `extra_args`: a `Plan`, and after admission its fields
SAMPLING_FIELDS = ("temperature", "top_p", "top_k", "min_p")


class Prompts(NamedTuple):
    """Where the base reads another prompt than the instruct: its own, or one less its markers."""

    instruct_length: int
    base_ids: list[int]  # of the option `base_prompt`; empty without it
    hidden: list[int]  # without it, the positions of the plain-text markers

    @property
    def lengths(self) -> dict[str, int]:
        base_length = len(self.base_ids) or self.instruct_length
        return {"instruct": self.instruct_length, "base": base_length}


class Plan(Options):
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    prompts: Prompts | None = None  # Admission, which has the tokens, adds this.

    @classmethod
    def resolve(cls, requested: Mapping[str, Any], params: SamplingParams, towers: Towers) -> Self:
        """Raises `OptionError`."""
        options = towers.pair.resolve(requested)
        sampling = {field: getattr(params, field) for field in SAMPLING_FIELDS}
        cuts = params.top_p < 1, 0 < params.top_k < towers.vocabulary.size, params.min_p > 0
        if options.truncate and params.temperature and not (any(cuts) or options.typical_p < 1):
            sampling["top_p"] = towers.pair.top_p  # Many clients send 1 to mean "not set".
        return cls.model_construct(**dict(options), **sampling)

    @classmethod
    def of(cls, params: SamplingParams, towers: Towers) -> Self:
        """The plan that `params` carries, or else one made from its options."""
        extra_args = params.extra_args or {}
        plan = extra_args.get(KEY) or cls.resolve(extra_args, params, towers)
        if not isinstance(plan, cls):  # which nothing that came as JSON can be
            raise OptionError(KEY, "no such option")
        return plan

    @classmethod
    def admitted(cls, params: SamplingParams | None) -> Self | None:
        """In the engine. vLLM's warm-up requests and those of other models have none."""
        if not (params and (fields := (params.extra_args or {}).get(KEY))):
            return None
        prompts = fields["prompts"] and Prompts(*fields["prompts"])
        return cls.model_construct(**fields | {"prompts": prompts})

    def attached_to(self, params: SamplingParams) -> SamplingParams:
        own = copy(params)
        own.extra_args = (params.extra_args or {}) | {KEY: self}
        return own

    @property
    def weight(self) -> float:
        """Of the base's shift."""
        return 0 if self.base_only or not self.temperature else (1 - self.gamma) / self.temperature

    @property
    def mode(self) -> str:
        return "base" if self.base_only else "mixed" if self.weight else "instruct"

    @property
    def reads_base(self) -> bool:
        return self.mode != "instruct"

    @property
    def settings(self) -> dict[str, Any]:
        """What a reply reports."""
        return {"mode": self.mode, **self.model_dump(exclude_none=True)}
