"""Where the base reads another prompt than the instruct model: its own, or one less its markers.

Admission works that out, and leaves it in `extra_args` for the scheduler and the workers.
"""

from typing import NamedTuple, Self

from vllm import SamplingParams
from vllm.v1.engine import EngineCoreRequest

from conformative.options import OptionError
from conformative_server.engine.towers import Towers
from conformative_server.pair.markers import marker_positions

KEY = "conformative_base_prompt"


class BasePrompt(NamedTuple):
    instruct_length: int
    token_ids: list[int]  # of the option `base_prompt`; empty without it
    hidden: list[int]  # without it, the positions of the plain-text markers

    @classmethod
    def of(cls, params: SamplingParams | None) -> Self | None:
        fields = (params.extra_args or {}).get(KEY) if params else None
        return fields and cls(*fields)

    @property
    def lengths(self) -> dict[str, int]:
        base_length = len(self.token_ids) or self.instruct_length
        return {"instruct": self.instruct_length, "base": base_length}

    def attach(self, params: SamplingParams) -> None:
        params.extra_args = {**(params.extra_args or {}), KEY: tuple(self)}


def admit(request: EngineCoreRequest, text: str, towers: Towers, limit: int) -> None:
    """Give the base `text` to read. Raises `OptionError`."""
    params, length = request.params, len(request.prompt_token_ids or ())
    assert isinstance(params, SamplingParams) and params.max_tokens is not None
    ids = towers.encode_for_base(text, max_length=limit)
    if length + params.max_tokens == limit:  # The request takes whatever room there is.
        params.max_tokens = max(1, limit - max(length, len(ids)))
    if not 0 < len(ids) <= limit - params.max_tokens:
        raise OptionError(
            "base_prompt", f"it and the reply must fit the context limit of {limit} tokens"
        )
    BasePrompt(length, ids, hidden=[]).attach(params)


def hide_text_markers(request: EngineCoreRequest, towers: Towers) -> None:
    if markers := towers.vocabulary.text_markers:
        pieces = towers.tokenizer.convert_ids_to_tokens(request.prompt_token_ids)
        if hidden := marker_positions([piece or "" for piece in pieces], markers):
            BasePrompt(len(pieces), [], hidden).attach(request.params)
