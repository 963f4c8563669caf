"""The request for each sample: templates, sampling fields and seeds."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from conformative import UserError
from conformative.options import SHARED, Options
from conformative_client.conversations import Turn
from conformative_client.prompts import Prompt
from conformative_client.questions import INPUTS, JOINT, SYSTEMS
from conformative_client.run import ServedModel
from conformative_client.settings import OPTIONS, Format, Settings

PAPER_TEMPLATES: dict[Format, str] = {
    "chat": "Writing prompt: {prompt}\n\nWrite a story",
    "completion": "Writing prompt: {prompt}\n\nThe story is as follows: {incipit}",
}

_PLACEHOLDER = re.compile(r"(\s*)\{(\w[\w -]*)\}")
SEED_RANGE = 2**31  # what every server, JavaScript and a spreadsheet all hold exactly
_HAVE_OPTIONS = {"model", "gamma", "temperature", "top_p", "max_tokens", "seed"}
_FIXED = {"n": 1, "stream": False, "echo": False, "prompt": None, "messages": None}
# Another server would ignore these without a word, and so return ordinary samples.
_ONLY_OURS = Options.model_fields.keys() - {"gamma", *SHARED}


def check_settings(settings: Settings) -> None:
    extra = settings.extra_body
    for name, value in with_xargs(extra).items():
        if name in _HAVE_OPTIONS and value is not None:
            raise UserError(f'extra body: set "{name}" with --{name.replace("_", "-")} instead.')
        if name in OPTIONS and getattr(settings, name) is not None:
            raise UserError(f'"{name}" is set twice. Take it out of the extra body.')
    if problem := _fixed_field_problem(extra):
        raise UserError(f"extra body: {problem}")
    if settings.template != "paper" and not _PLACEHOLDER.search(settings.template):
        raise UserError(
            f'the template "{settings.template}" has no {{prompt}}. Add one, or use "paper".'
        )


def check_prompt(prompt: Prompt, settings: Settings) -> None:
    _, body = build_request(prompt, settings)
    try:
        json.dumps(body, allow_nan=False, ensure_ascii=False).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise prompt.error(f"its request cannot be sent as JSON ({error}).") from None


def resolve(settings: Settings, model: ServedModel) -> Settings:
    """Pin what was left to the server, so that it is sent with each request and recorded."""
    gamma = model.settings.get("gamma", 1.0) if settings.gamma is None else settings.gamma
    return settings.model_copy(update={"model": model.id, "gamma": gamma})


def build_request(prompt: Prompt, settings: Settings) -> tuple[str, dict[str, Any]]:
    """The path and body for a prompt's first sample. Raises `UserError` if the two do not fit."""
    if problem := _fixed_field_problem(prompt.body):
        raise prompt.error(problem)
    format_ = prompt.format or settings.format
    prompt = _less_placed_system(prompt, settings.template)
    body = {
        "model": settings.model,
        "gamma": settings.gamma,
        "temperature": settings.temperature,
        "top_p": settings.top_p,
        "max_tokens": settings.max_tokens,
        "seed": _first_seed(prompt, prompt.body.get("seed", settings.seed)),
        **settings.options,
        **{name: value for name, value in prompt.body.items() if name != "seed"},
        **(_chat(prompt, settings) if format_ == "chat" else _completion(prompt, settings)),
    }
    if base_prompt := prompt.base_prompt or settings.base_prompt:
        body["base_prompt"] = _with_incipit(base_prompt, prompt.incipit)
    if body.get("max_completion_tokens") is not None:
        del body["max_tokens"]  # OpenAI refuses the two together
    path = "chat/completions" if format_ == "chat" else "completions"
    return path, {name: value for name, value in body.items() if value is not None}


def for_model(body: dict[str, Any], model: ServedModel) -> dict[str, Any]:
    """Refuse what the server would ignore, and leave out what it might reject."""
    if model.conformative is not None:
        return body
    fields = with_xargs(body)
    ignored = [name for name in fields if name in _ONLY_OURS]
    if fields.get("gamma", 1) != 1:
        ignored.insert(0, f"gamma {fields['gamma']}")
    if ignored:
        raise UserError(
            f'"{model.id}" is not served by Conformative, so {" and ".join(ignored)} would be '
            "ignored. Leave that out, or point --url at `conformative serve`."
        )
    return {name: value for name, value in body.items() if name != "gamma"}


def conversation(prompt: Prompt, settings: Settings) -> list[Turn]:
    """The turns that a reply answers. A completion's prompt, less the incipit, is the user's."""
    prompt = _less_placed_system(prompt, settings.template)
    if not prompt.messages and (prompt.format or settings.format) == "completion":
        text = _completion(replace(prompt, incipit=""), settings)["prompt"]
        return [{"role": "user", "content": text}]
    template = PAPER_TEMPLATES["chat"] if settings.template == "paper" else settings.template
    if "{incipit}" in template:
        raise UserError("in a chat the incipit opens the reply. Take it out of the template.")
    question = {"role": "user", "content": prompt.prompt}
    messages = prompt.messages or [question]
    if template != "{prompt}":
        if messages[-1] != question:
            raise prompt.error("a template fills only a plain last question. Leave it out.")
        messages = [*messages[:-1], question | {"content": _fill(template, prompt)}]
    if settings.system is not None and messages[0]["role"] not in ("system", "developer"):
        return [{"role": "system", "content": settings.system}, *messages]
    return messages


def sample_seed(first_seed: int, index: int) -> int:
    """Counting on from the first, where hashing might collide, keeps a prompt's seeds distinct."""
    return (first_seed + index) % SEED_RANGE


def placed(template: str) -> set[str]:
    """The names in a template's braces."""
    return {name.casefold() for _, name in _PLACEHOLDER.findall(template)}


def _less_placed_system(prompt: Prompt, template: str) -> Prompt:
    """A system column that the template places is not sent as a turn too."""
    turns = prompt.messages or []
    if turns and turns[0]["role"] == "system" and not placed(template).isdisjoint(SYSTEMS):
        return replace(prompt, messages=turns[1:] if len(turns) > 2 else None)
    return prompt


def _first_seed(prompt: Prompt, run_seed: Any) -> int:
    key = json.dumps([run_seed, prompt.id, prompt.prompt, prompt.incipit])
    return int.from_bytes(hashlib.sha256(key.encode()).digest()[:4]) % SEED_RANGE


def with_xargs(body: Mapping[str, Any]) -> dict[str, Any]:
    xargs = body.get("vllm_xargs")
    return {**body, **(xargs if isinstance(xargs, dict) else {})}


def _fixed_field_problem(body: Mapping[str, Any]) -> str | None:
    for name, value in _FIXED.items():
        if body.get(name) not in (None, value):
            return f'remove "{name}": a request brings one whole sample, and -n sets how many.'
    return None


def _chat(prompt: Prompt, settings: Settings) -> dict[str, Any]:
    messages = conversation(prompt, settings)
    if messages[-1]["role"] == "assistant" and "continue_final_message" not in {
        **settings.extra_body,
        **prompt.body,
    }:
        raise prompt.error(
            '"messages" ends with the assistant\'s turn. Remove it to answer again, or give its '
            "words as the incipit to go on from them."
        )
    if not prompt.incipit:
        return {"messages": messages}
    # The server renders the template and leaves the turn open. Text rendered here and sent as a
    # completion would be given a second BOS token.
    return {
        "messages": [*messages, {"role": "assistant", "content": prompt.incipit}],
        "continue_final_message": True,
        "add_generation_prompt": False,
    }


def _completion(prompt: Prompt, settings: Settings) -> dict[str, Any]:
    if prompt.messages or settings.system is not None:
        raise prompt.error("a conversation or a system prompt needs the chat format.")
    template = PAPER_TEMPLATES["completion"] if settings.template == "paper" else settings.template
    if "{incipit}" not in template:
        template += "\n\n{incipit}"
    elif not template.endswith("{incipit}"):
        raise UserError("the model continues the incipit, so the template must end with {incipit}.")
    return {"prompt": _fill(template, prompt)}


def _with_incipit(text: str, incipit: str) -> str:
    """Both models continue the same reply, so the base must read the incipit too."""
    if text.endswith(incipit):
        return text
    return text + incipit if text[-1].isspace() or incipit[0].isspace() else f"{text} {incipit}"


def _fill(template: str, prompt: Prompt) -> str:
    """Substitute in one pass, so braces in a prompt, and JSON in a template, stay as they are."""
    if template == "{prompt}":
        return prompt.prompt
    values = {name.casefold(): value for name, value in prompt.own_columns().items()}
    text = prompt.prompt
    for name in reversed(INPUTS):
        if name in placed(template):  # so that it is not sent twice
            text = text.removesuffix(f"{JOINT}{values.get(name)}")
    values |= {"prompt": text, "incipit": prompt.incipit, "id": prompt.id}

    def substitute(match: re.Match[str]) -> str:
        space, name = match[1], match[2].casefold()
        if values.get(name) is None:
            found = ", ".join(key for key, value in values.items() if value is not None)
            raise prompt.error(f"the template needs {{{match[2]}}}, but this row has: {found}.")
        # Tokens carry their leading space, so a prompt that ends in one derails the model.
        return "" if name == "incipit" and not prompt.incipit else f"{space}{values[name]}"

    return _PLACEHOLDER.sub(substitute, template)
