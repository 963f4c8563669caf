"""Which pretrained model an instruct model was tuned from."""

import json
import re
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from conformative import UserError
from conformative_server.pair.checkpoint import Checkpoint
from conformative_server.pair.config import PairConfig

_STAGE = "(?:-SFT|-DPO)?"
# Patterns for the start of a family's names and for a tuned model's ending, and the base's ending.
# They need no model card, which a machine that is offline may lack.
_FAMILIES = [
    (r"HuggingFaceTB/SmolLM2?-[\d.]+[MB]", "-Instruct", ""),
    (r"google/gemma-(?:2-\d+b|3-270m|4-(?:E[24]B|12B|26B-A4B|31B))", "-it", ""),
    (r"google/gemma-3-\d+b", "-it", "-pt"),
    (r"ibm-granite/granite-4\.0-(?:h-)?(?:350m|1b|micro)", "", "-base"),
    (r"ibm-granite/granite-4\.0-h-(?:tiny|small)", "", "-base"),
    (r"meta-llama/(?:Meta-)?Llama-3(?:\.[12])?-\d+B", "-Instruct", ""),
    (r"mistralai/(?:Mistral-7B|Mixtral-8x(?:7|22)B)", r"-Instruct-v0\.1", "-v0.1"),
    (r"mistralai/Mistral-7B", r"-Instruct-v0\.3", "-v0.3"),
    (r"mistralai/Mistral-Small-24B", "-Instruct-2501", "-Base-2501"),
    (r"mistralai/Mistral-Small-3\.", "1-24B-Instruct-2503|2-24B-Instruct-2506", "1-24B-Base-2503"),
    (r"allenai/OLMo-7B-0724", "-(?:SFT|Instruct)-hf", "-hf"),
    (r"allenai/(?:OLMo-2-\d{4}-\d+B|OLMoE-1B-7B-\d{4})", "-(?:SFT|DPO|Instruct)", ""),
    (r"allenai/Olmo-3", f"-7B-(?:Instruct|Think){_STAGE}", "-1025-7B"),
    (r"allenai/Olmo-3", rf"(?:\.1)?-32B-(?:Instruct|Think){_STAGE}", "-1125-32B"),
    (r"Qwen/Qwen2(?:\.5)?(?:-Coder)?-[\d.]+B", "-Instruct", ""),
    (r"Qwen/Qwen3-(?:(?:0\.6|1\.7|4|8|14)B|30B-A3B)", "", "-Base"),
    (r"Qwen/Qwen3\.5-(?:(?:0\.8|2|4|9)B|35B-A3B)", "", "-Base"),
]


class Origin(NamedTuple):
    base: str
    reasons: tuple[str, ...]
    tuned: bool  # whether any step from the base did more than quantise


def read_pair(instruct: str, args: Mapping[str, Any], /, **settings: Any) -> PairConfig:
    """The pair that `args` describe, among vLLM's arguments. They override `settings`."""
    settings |= {name: v for name in PairConfig.model_fields if (v := args.get(name)) is not None}
    if not settings.get("base"):
        settings["base"] = default_base(instruct, args.get("hf_token"), args.get("revision"))
    return PairConfig.parse(settings)


def default_base(
    instruct: str, token: str | bool | None = None, revision: str | None = None
) -> str:
    """The model that `instruct` was tuned from, told on stderr. Raises `UserError` if unsure."""
    model = Checkpoint("instruct", instruct, revision, token)
    if not _family_base(instruct):
        model.find()  # A mistyped name has no base either, but that is not the fault to report.
    try:
        origin = _trace(model, {})
        if not origin.tuned:
            raise UserError(f"It is not a tuned model: {'; '.join(origin.reasons)}.")
    except UserError as error:
        remedy = "Give --base NAME or --base none."
        raise UserError(f"No base model is known for {instruct}. {error} {remedy}") from None
    print(f"The base is {origin.base}: {'; '.join(origin.reasons)}.", file=sys.stderr)
    return origin.base


def _family_base(name: str) -> str | None:
    """The base of a known family, whether `name` is one of its tuned models or the base itself."""
    for stem, tuned, base in _FAMILIES:
        if match := re.fullmatch(f"({stem})(?:{tuned}|{re.escape(base)})", name, re.IGNORECASE):
            return match[1] + base
    return None


def _trace(model: Checkpoint, seen: dict[str, Origin | None]) -> Origin:
    """Follow model cards up from `model`. In `seen`, None marks the models on the way here."""
    name = model.name
    if base := _family_base(name):
        tuned = base.lower() != name.lower()
        reason = f"{name} is {'a tuned model' if tuned else 'the base'} of a known family"
        return Origin(base, (reason,), tuned)
    if name in seen:
        if origin := seen[name]:
            return origin
        raise UserError(f"The model cards lead from {name} back to itself.")

    seen[name] = None
    parents, relation = _read_card(model)
    if not parents:
        _check_pretrained(model)
        origin = Origin(name, (f"{name} names no parent and has no chat template",), tuned=False)
    else:
        origins = [_trace(Checkpoint("parent", p, token=model.token), seen) for p in parents]
        if len({origin.base.lower() for origin in origins}) > 1:
            bases = ", ".join(sorted({origin.base for origin in origins}))
            raise UserError(f"{name} merges models that have different bases ({bases}).")
        reason = f"the card of {name} names {' and '.join(parents)}"
        tuned = any(origin.tuned for origin in origins) or not _is_copy(model, relation)
        origin = Origin(origins[0].base, (reason, *origins[0].reasons), tuned)
    seen[name] = origin
    return origin


def _read_card(model: Checkpoint) -> tuple[list[str], Any]:
    """The models that this one was made from, and how, from the top of its README.md."""
    from huggingface_hub import metadata_load
    from yaml import YAMLError

    file = model.file("README.md")
    try:
        card = (file and metadata_load(file)) or {}
    except (ValueError, YAMLError):
        raise UserError(f"The card of {model.name} does not start with valid YAML.") from None
    named = card.get("base_model") or []
    parents = named if isinstance(named, list) else [named]
    for parent in parents:
        # A path in a card from the Hub means a folder on its author's machine.
        if not isinstance(parent, str) or (Checkpoint("parent", parent).is_local > model.is_local):
            raise UserError(f"The card of {model.name} names {parent!r}, which is not on the Hub.")
    return parents, card.get("base_model_relation")


def _is_copy(model: Checkpoint, relation: Any) -> bool:
    """Whether it only quantises its parent. Most cards leave the relation to be inferred."""
    if relation:
        return relation == "quantized"
    return "quantization_config" in _read_json(model, "config.json")


def _check_pretrained(model: Checkpoint) -> None:
    """Many instruct models name no parent. Their chat template gives them away."""
    from huggingface_hub import is_offline_mode

    tokenizer = _read_json(model, "tokenizer_config.json")
    templates = (model.file(f"chat_template.{kind}") for kind in ("jinja", "json"))
    if tokenizer.get("chat_template") or any(templates):
        doubt = "it has a chat template, so it may be an instruct model"
    elif not (tokenizer and model.file("config.json")):
        doubt = "it has no configuration and tokenizer in Transformers' format"
    else:
        return
    if is_offline_mode() and not (model.is_local or model.file("README.md")):
        download = f"hf download {model.name} README.md"
        raise UserError(f"HF_HUB_OFFLINE is set, and a model card is missing ({download}).")
    raise UserError(f"{model.name} has no card that names a base_model, and {doubt}.")


def _read_json(model: Checkpoint, filename: str) -> dict[str, Any]:
    file = model.file(filename)
    try:
        return dict(json.loads(file.read_bytes())) if file else {}
    except (TypeError, ValueError):
        raise model.error(f"{filename} is cut short or damaged.") from None
