"""The markers around a model's reasoning, as vLLM's reasoning parsers know them."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from vllm.config import VllmConfig
from vllm.reasoning import ReasoningParserManager


def markers_in_use(tokenizer: Any) -> dict[str, str]:
    """Of all the parsers' markers, those that have a token of their own or are in the template."""
    added, template = tokenizer.get_added_vocab(), str(tokenizer.chat_template)
    known = _markers(ReasoningParserManager.list_registered(), tokenizer)
    return {start: end for start, end in known.items() if start in added or start in template}


def markers_asked_for(config: VllmConfig, tokenizer: Any) -> dict[str, str]:
    """Those of --reasoning-parser and --reasoning-config."""
    markers = _markers([config.structured_outputs_config.reasoning_parser], tokenizer)
    if (own := config.reasoning_config) and own.reasoning_start_str:
        markers.setdefault(own.reasoning_start_str, own.reasoning_end_str)
    return markers


def _markers(parser_names: Iterable[str], tokenizer: Any) -> dict[str, str]:
    markers = {}
    for name in parser_names:
        with suppress(Exception):  # Each has its own way to refuse another model's tokenizer.
            parser = ReasoningParserManager.get_reasoning_parser(name)(tokenizer)
            markers[parser.reasoning_start_str.strip()] = parser.reasoning_end_str.strip()
    return markers
