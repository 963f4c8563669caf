"""A prompt of its own for the base.

Both towers share one token count and block table. So the shorter prompt is padded on the left,
and that tower's attention starts after the padding.
"""

from dataclasses import dataclass
from functools import wraps
from hashlib import sha256
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor
from vllm import SamplingParams
from vllm.platforms import current_platform
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.metrics.stats import PrefillStats
from vllm.v1.request import Request

from conformative_server.engine.towers import Towers
from conformative_server.options import OptionError

# Admission leaves the base's token ids, and the length of the instruct's, in `extra_args`.
KEY = "conformative_base_prompt"


def admit(request: EngineCoreRequest, text: str, towers: Towers, limit: int) -> None:
    """Tokenise and check `text`. Raises `OptionError`."""
    params, length = request.params, len(request.prompt_token_ids or ())
    assert isinstance(params, SamplingParams) and params.max_tokens is not None
    if not getattr(current_platform, "attention_skips_padding", False):
        raise OptionError("base_prompt", "only the CPU platform's attention can hide padding")
    ids = towers.encode_for_base(text, max_length=limit)
    if length + params.max_tokens == limit:  # The request takes whatever room there is.
        params.max_tokens = max(1, limit - max(length, len(ids)))
    if not 0 < len(ids) <= limit - params.max_tokens:
        raise OptionError(
            "base_prompt", f"it and the reply must fit the context limit of {limit} tokens"
        )
    params.extra_args = {**(params.extra_args or {}), KEY: (ids, length)}
    request.cache_salt = f"{sha256(repr((ids, length)).encode()).hexdigest()}/{request.cache_salt}"


def install() -> None:
    """Pad the instruct's prompt as it enters the scheduler, out of sight of usage and echo.

    Guarded by test_a_base_prompt_leaves_no_trace_in_the_reply.
    """
    convert = Request.from_engine_core_request

    @wraps(convert)
    def pad_and_convert(request: EngineCoreRequest, *args: Any, **kwargs: Any) -> Request:
        prompts = _prompts(request.sampling_params)
        padding = len(prompts[0]) - prompts[1] if prompts else 0
        if padding <= 0:
            return convert(request, *args, **kwargs)
        ids = np.asarray(request.prompt_token_ids).tolist()  # an array if it crossed processes
        # Repeating a token of the prompt leaves the repetition penalty as it is.
        padded = convert(
            replace(request, prompt_token_ids=ids[:1] * padding + ids), *args, **kwargs
        )
        padded.prefill_stats = _UnpaddedStats(padding=padding)
        return padded

    Request.from_engine_core_request = staticmethod(pad_and_convert)


@dataclass
class _UnpaddedStats(PrefillStats):
    padding: int = 0

    def finalize(self, num_cached_tokens: int) -> None:
        hits = max(0, self.num_cached_tokens - self.padding)
        self.set(self.num_prompt_tokens - self.padding, hits, 0)
        super().finalize(max(0, num_cached_tokens - self.padding))


class BasePrompts:
    """The base prompts of the running requests, by slot."""

    def __init__(self, max_num_reqs: int) -> None:
        self._padded: dict[int, Tensor] = {}
        self._padding = np.zeros((2, max_num_reqs), np.int64)  # the instruct's, the base's

    def add_request(self, slot: int, params: SamplingParams) -> None:
        self._padded.pop(slot, None)
        self._padding[:, slot] = 0
        if prompts := _prompts(params):
            ids, length = prompts
            self._padded[slot] = torch.tensor(ids[:1] * (length - len(ids)) + ids)
            self._padding[:, slot] = max(0, len(ids) - length), max(0, length - len(ids))

    def padding(self, slots: np.ndarray) -> dict[str, np.ndarray]:
        """For each tower that has any, the length of each request's padding."""
        towers = zip(("instruct", "base"), self._padding[:, slots], strict=True)
        return {tower: padding for tower, padding in towers if padding.any()}

    def overwrite(self, input_ids: Tensor, batch: Any) -> None:
        """Put in the part of each base prompt that this step covers."""
        for row in np.flatnonzero(batch.is_prefilling_np) if self._padded else ():
            if (padded := self._padded.get(batch.idx_mapping_np[row])) is not None:
                part = padded[batch.num_computed_tokens_np[row] :][
                    : batch.num_scheduled_tokens[row]
                ]
                input_ids[batch.query_start_loc_np[row] :][: len(part)] = part


def _prompts(params: SamplingParams | None) -> tuple[list[int], int] | None:
    return (params.extra_args or {}).get(KEY) if params else None
