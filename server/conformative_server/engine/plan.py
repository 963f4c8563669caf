"""What one request asks of each tower. Admission and the workers must agree on this."""

from dataclasses import dataclass
from typing import Self

from vllm import SamplingParams

from conformative.options import Options
from conformative_server.pair.config import PairConfig


@dataclass(frozen=True)
class Plan:
    options: Options
    weight: float  # of the base's shift: (1 - gamma) / temperature

    @classmethod
    def of(cls, params: SamplingParams, pair: PairConfig) -> Self:
        """Raises `OptionError`."""
        options = pair.resolve(params.extra_args or {})
        if params.temperature == 0 or options.base_only:
            return cls(options, weight=0)
        return cls(options, (1 - options.gamma) / params.temperature)

    @property
    def mixes(self) -> bool:
        return self.weight > 0

    @property
    def reads_instruct(self) -> bool:
        return not self.options.base_only

    @property
    def reads_base(self) -> bool:
        return self.options.base_only or self.mixes

    @property
    def cache_key(self) -> str:
        """Requests may share KV blocks only if they ran the same towers on the same input."""
        return f"{self.reads_instruct}/{self.reads_base and self.options.base_context}"
