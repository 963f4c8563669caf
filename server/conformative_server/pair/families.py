"""Which base model an instruct model was tuned from."""

import re
from collections.abc import Mapping
from typing import Any

from conformative import UserError
from conformative_server.pair.checkpoint import Checkpoint
from conformative_server.pair.config import PairConfig

_FAMILIES = {
    r"(HuggingFaceTB/SmolLM2?-[\d.]+[MB])-Instruct": r"\1",
    r"(google/gemma-2-\d+b)-it": r"\1",
    r"(meta-llama/(?:Meta-)?Llama-3(?:\.[12])?-\d+B)-Instruct": r"\1",
    r"(mistralai/Mistral-7B)-Instruct(-v0\.[13])": r"\1\2",
    r"(allenai/OLMo-7B-0724)-(?:SFT|Instruct)-hf": r"\1-hf",
    r"(allenai/OLMo-2-\d{4}-\d+B)-(?:SFT|DPO|Instruct)": r"\1",
    r"(Qwen/Qwen2(?:\.5)?-[\d.]+B)-Instruct": r"\1",
    r"Qwen/Qwen3-(?:0\.6|1\.7|4|8|14)B": r"\g<0>-Base",
}


def read_pair(instruct: str, args: Mapping[str, Any], **settings: Any) -> PairConfig:
    """The pair that `args` describe, among vLLM's arguments. They override `settings`."""
    settings |= {name: v for name in PairConfig.model_fields if (v := args.get(name)) is not None}
    base = settings.get("base") or default_base(instruct, args.get("hf_token"))
    return PairConfig.parse(settings | {"base": base})


def default_base(instruct: str, token: str | bool | None = None) -> str:
    """The checkpoint that `instruct` was tuned from. Raises `UserError` for an unknown family."""
    for pattern, base in _FAMILIES.items():
        if match := re.fullmatch(pattern, instruct, re.IGNORECASE):
            return match.expand(base)
    Checkpoint("instruct", instruct, token=token).find()  # A mistyped name has no family either.
    raise UserError(f"No base model is known for {instruct}. Give --base NAME or --base none.")
