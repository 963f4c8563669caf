"""Chats in their usual spellings, as the messages that a server takes."""

import hashlib
import json
from typing import Any

from conformative_client.records import Record
from conformative_client.values import json_or_text

Turn = dict[str, Any]

_ROLES = {"human": "user", "prompter": "user"} | dict.fromkeys(
    ("gpt", "chatgpt", "bot", "model"), "assistant"
)
_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
_TEXT_PARTS = (None, "text", "input_text", "output_text")


def list_in(record: Record, name: str, example: str) -> list[Any]:
    """A field that holds a list, which in a sheet is written as JSON."""
    value = record.fields[name]
    items = json_or_text(value) if isinstance(value, str) else value
    if not isinstance(items, list):
        raise record.error(f'"{name}" must be a JSON list like {example}.')
    return items


def parse_turns(record: Record, name: str, needs_user: bool = True) -> list[Turn]:
    example = '[{"role": "user", "content": "Hello"}]'
    turns = [_turn(record, name, item) for item in list_in(record, name, example)]
    if not all(turns):
        raise record.error(f'"{name}" must be a JSON list like {example}.')
    # A chat template takes any role, and the model would then answer no one.
    if needs_user and turns and "user" not in (roles := [turn["role"] for turn in turns]):
        raise record.error(f'"{name}" has no "user" turn (found: {", ".join(roles)}).')
    return turns


def text_of(turn: Turn) -> str:
    content = turn.get("content") or ""
    if isinstance(content, str):
        return content
    return "\n".join(str(p["text"]) for p in content if isinstance(p, dict) and "text" in p)


def is_only_text(turn: Turn) -> bool:
    parts = turn["content"] if isinstance(turn.get("content"), list) else ()
    return not turn.get("tool_calls") and all(isinstance(p, dict) and "text" in p for p in parts)


def transcript(prompt: str, messages: list[Turn] | None) -> str:
    """What was asked, as one text that tells any two conversations apart.

    A conversation of one question is that question, so it matches the same plain prompt.
    """
    if not messages:
        return prompt
    if len(messages) == 1:
        return _shown(messages[0])
    return "\n\n".join(f"{turn.get('role')}: {_shown(turn)}" for turn in messages)


def _shown(turn: Turn) -> str:
    if is_only_text(turn):
        return text_of(turn)
    digest = hashlib.sha256(json.dumps(turn, sort_keys=True).encode()).hexdigest()
    return f"{text_of(turn)} [{digest[:8]}]"  # stands for an image or a tool call


def _turn(record: Record, name: str, item: Any) -> Turn:
    """Empty if `item` is no turn."""
    if not isinstance(item, dict):
        return {}
    if is_sharegpt := "role" not in item:
        item = {"role": item.get("from"), "content": item.get("value")}
    role, content = item["role"], item.get("content")
    if not (isinstance(role, str) and (isinstance(content, str | list) or "tool_calls" in item)):
        return {}
    role = _ROLES.get(role := role.strip().lower(), role)
    if is_sharegpt and role not in _KNOWN_ROLES:
        raise record.error(f'"{name}" has a turn from "{role}". Use human, gpt or system.')
    if isinstance(content, list):
        item = item | {"content": [_part(record, name, part) for part in content]}
    return item | {"role": role}


def _part(record: Record, name: str, part: Any) -> Any:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if isinstance(part, dict):
        if part.get("type") not in _TEXT_PARTS:
            return part  # an image, say, which is for the server to judge
        for key in ("text", "value", "content"):
            if isinstance(part.get(key), str):
                rest = {other: value for other, value in part.items() if other != key}
                return rest | {"type": "text", "text": part[key]}
    raise record.error(f'"{name}" has a part with no "text": {part!r:.60}.')
