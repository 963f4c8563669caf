"""What to ask for: prompts, from a file or from Python."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from conformative import UserError
from conformative_client.records import Record, no_column, read_records
from conformative_client.settings import Format

_OPTIONAL = ("id", "custom_id", "incipit", "base_prompt")
_REMEDY = ", or name it with --prompt-field"
_BATCH_FORMATS: dict[str, Format] = {
    "/v1/chat/completions": "chat",
    "/v1/completions": "completion",
}


@dataclass(frozen=True, slots=True)
class Prompt:
    """One input. Several may share a `prompt` and differ in `incipit`."""

    prompt: str  # fills the template; beside `messages`, it only labels the samples
    id: str = ""  # unique in a run; by default the prompt's position, from 1
    incipit: str = ""  # the reply's opening words, which the model continues
    messages: list[dict[str, Any]] | None = None  # a conversation, sent without a template
    base_prompt: str = ""  # what the base model reads instead of the prompt, before the incipit
    columns: dict[str, Any] = field(default_factory=dict)  # copied to each sample
    body: dict[str, Any] = field(default_factory=dict)  # request fields; they beat the settings
    format: Format | None = None  # beats the settings' format
    place: str = field(default="", compare=False)  # file and line, for messages

    def error(self, problem: str) -> UserError:
        return UserError(f"{self.place or f'prompt {self.id}'}: {problem}")


def read_prompts(path: Path | str, prompt_field: str = "prompt") -> list[Prompt]:
    """Read and check a whole prompt file; see `read_records` for the formats."""
    records = read_records(path, (prompt_field, "messages", "body"), _OPTIONAL, _REMEDY)
    prompts = identify(_parse(record, prompt_field) for record in records)
    if not prompts:
        raise UserError(f"{path}: the file holds no prompts.")
    return prompts


def identify(prompts: Iterable[Prompt | str]) -> list[Prompt]:
    """Give each prompt that has no id its position, and refuse an id used twice."""
    by_id: dict[str, Prompt] = {}
    for position, item in enumerate(prompts, 1):
        prompt = Prompt(item) if isinstance(item, str) else item
        if not prompt.id:
            prompt = replace(prompt, id=str(position))
        if first := by_id.get(prompt.id):
            where = first.place or "an earlier prompt"
            raise prompt.error(f'{where} has the id "{prompt.id}" too. Give each its own.')
        by_id[prompt.id] = prompt
    return list(by_id.values())


def input_hash(prompts: Sequence[Prompt]) -> str:
    """SHA-256 of the content, so a file saved again in another way keeps its hash."""
    digest = hashlib.sha256()
    for p in prompts:
        content = (p.id, p.prompt, p.incipit, p.messages, p.base_prompt, p.columns, p.body)
        try:
            text = json.dumps((*content, p.format), sort_keys=True, ensure_ascii=False)
            digest.update(text.encode())
        except (TypeError, UnicodeEncodeError) as error:
            raise p.error(f"a value cannot be stored as JSON ({error}).") from None
    return digest.hexdigest()


def _parse(record: Record, prompt_field: str) -> Prompt:
    columns = record.fields

    def take_text(name: str) -> str:
        value = columns.pop(name, None)
        if isinstance(value, dict | list | bool | float):
            raise record.error(f'"{name}" must be text, but is {json.dumps(value)[:40]}.')
        return "" if value is None else str(value)

    body: dict[str, Any] = {}
    format_ = None
    if prompt_field != "body" and isinstance(columns.get("body"), dict):
        body, format_ = _unpack_batch_line(record, prompt_field)
    id_ = take_text("id" if "id" in columns else "custom_id")
    incipit, base_prompt = take_text("incipit"), take_text("base_prompt")
    if isinstance(columns.get(prompt_field), list) and not columns.get("messages"):
        columns["messages"] = columns.pop(prompt_field)  # as chat data sets on the Hub have it
    if prompt_field not in columns and "messages" not in columns:
        raise record.error(no_column(prompt_field, columns, _REMEDY))
    text = take_text(prompt_field)
    messages = _messages(record, columns.pop("messages", None))
    if messages and messages[-1]["role"] == "assistant":
        if incipit:
            raise record.error('"messages" ends with an assistant turn, so drop it or "incipit".')
        incipit = _text_of(messages.pop())
    if messages:
        asked = (_text_of(turn) for turn in reversed(messages) if turn["role"] == "user")
        text = text or next(asked, "")
    elif not text.strip():
        raise record.error(f'"{prompt_field}" is empty. Fill it in or remove the row.')
    return Prompt(text, id_, incipit, messages, base_prompt, columns, body, format_, record.place)


def _unpack_batch_line(record: Record, prompt_field: str) -> tuple[dict[str, Any], Format]:
    """Move the prompt of an OpenAI batch line up into its fields, and return what is left."""
    fields = record.fields
    body = fields.pop("body")
    url = fields.pop("url", "/v1/chat/completions" if "messages" in body else "/v1/completions")
    if str(url) not in _BATCH_FORMATS:
        raise record.error(f'"url" is {url}, but must be {" or ".join(_BATCH_FORMATS)}.')
    fields.pop("method", None)
    body.pop("model", None)  # a run has one model, and the file may have been written for another
    fields[prompt_field] = body.pop("prompt", None)
    fields["messages"] = body.pop("messages", None)
    return body, _BATCH_FORMATS[url]


def _messages(record: Record, value: Any) -> list[dict[str, Any]] | None:
    if not value:
        return None
    problem = '"messages" must be a JSON list like [{"role": "user", "content": "Hello"}].'
    try:
        turns = json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError:
        raise record.error(problem) from None
    if not isinstance(turns, list) or not all(map(_is_turn, turns)):
        raise record.error(problem)
    turns = [turn | {"role": turn["role"].strip().lower()} for turn in turns]
    # A chat template takes any role, and the model would then answer no one.
    if "user" not in (roles := [turn["role"] for turn in turns]):
        raise record.error(f'"messages" has no "user" turn (found: {", ".join(roles)}).')
    return turns


def _is_turn(turn: Any) -> bool:
    return (
        isinstance(turn, dict)
        and isinstance(turn.get("role"), str)
        and (isinstance(turn.get("content"), str | list) or "tool_calls" in turn)
    )


def _text_of(turn: dict[str, Any]) -> str:
    content = turn.get("content") or ""
    if isinstance(content, str):
        return content
    return "\n".join(str(p["text"]) for p in content if isinstance(p, dict) and "text" in p)
