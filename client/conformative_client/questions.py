"""What a row asks, in the shapes that data sets have. Generating and scoring read it alike."""

import re
import unicodedata
from functools import cache
from typing import Any, NamedTuple

from conformative_client.containers.header import folded
from conformative_client.conversations import Turn, list_in, parse_turns, text_of
from conformative_client.notices import notify
from conformative_client.records import Record, no_column
from conformative_client.spreadsheet import is_export
from conformative_client.values import is_missing

REMEDY = ", or name it with --prompt-field"
INPUTS = ("input", "context")  # what an instruction is about
SYSTEMS = ("system", "system_prompt")
CHATS = ("conversations", "conversation", "turns")
JOINT = "\n\n"  # between an instruction and its input

_INSTRUCTIONS = ("instruction", "question", "query", "problem")
_CHAT_AS_TEXT = re.compile(r"""\[\s*\{\s*["'](role|content|from)["']\s*:""")


class Question(NamedTuple):
    text: str  # beside `messages`, only a label
    messages: list[Turn] | None = None
    origin: tuple[str, str] | None = None  # the name and text of the user's own prompt column


class QuestionReader:
    """Reads the rows of one source, and says each thing about them once."""

    def __init__(self, prompt_field: str = "prompt") -> None:
        self.field = prompt_field
        self._notify = cache(notify)
        self._mentioned: set[tuple[str, ...]] = set()
        self.aliases = (*_INSTRUCTIONS, *CHATS, "input") if prompt_field == "prompt" else ()

    def finds(self, record: Record) -> bool:
        names = record.present((folded(self.field), "messages", *self.aliases))
        return any(_holds(record, name) for name in names)

    def take(self, record: Record) -> Question:
        """Removes the fields that held the text or the turns. The text may be empty."""
        fields, name = record.fields, self._column(record)
        kind = folded(name)
        turns = None
        if _holds(record, "messages"):
            turns = parse_turns(record, "messages")
        elif isinstance(fields.get(name), list) or (kind in CHATS and _holds_json(record, name)):
            turns = self._take_chat(record, name)
        own = unicodedata.normalize("NFC", record.text(name))
        fields.pop(name, None)
        fields.pop("messages", None)

        if _CHAT_AS_TEXT.match(text := own):
            self._notify(
                f'{record.path}: "{name}" looks like a conversation, but is text and is read as '
                'such. If it is one, name the column "messages".'
            )
        if kind in _INSTRUCTIONS and not turns:
            parts = (own, *map(record.text, record.present(INPUTS)))
            text = JOINT.join(part for part in parts if part.strip())
            if earlier := _history(record):
                turns = [*earlier, {"role": "user", "content": text}]
        if kind not in (*_INSTRUCTIONS, *CHATS, "input"):
            self._mention_unused(record, name, is_chat=bool(turns))
        elif system := next(filter(str.strip, map(record.text, record.present(SYSTEMS))), ""):
            turns = turns or [{"role": "user", "content": text}]
            if turns[0]["role"] != "system":
                turns = [{"role": "system", "content": system}, *turns]
        return Question(text, turns or None, (name, own) if own and name != "prompt" else None)

    def _column(self, record: Record) -> str:
        if _holds(record, self.field) or _holds(record, "messages"):
            return self.field
        names = record.present(self.aliases)
        if len(names) > 1:  # an input goes with the other
            names = [name for name in names if folded(name) != "input"]
        if len(names) > 1:
            raise record.error(
                f'both "{names[0]}" and "{names[1]}" could be the prompt. Name one with '
                "--prompt-field."
            )
        if self.field in record.fields or "messages" in record.fields:
            return self.field  # an empty cell is no reason to take another column
        if not names:
            raise record.error(no_column(self.field, record.fields, REMEDY))
        return names[0]

    def _mention_unused(self, record: Record, name: str, is_chat: bool) -> None:
        """Columns that look like the prompt, or part of it, and are only copied."""
        if (names := tuple(record.fields)) in self._mentioned or is_export(names):
            return
        self._mentioned.add(names)
        for other in record.present(_INSTRUCTIONS) if self.aliases else ():
            self._notify(
                f'{record.path}: "{other}" is not taken for the prompt. If it is the prompt, name '
                "it with --prompt-field."
            )
        remedy = "put it in a turn" if is_chat else f'rename "{name}" to "instruction"'
        for other in record.present((*SYSTEMS, *INPUTS)):
            self._notify(
                f'{record.path}: "{other}" is no part of the prompt, unless a template places it. '
                f"To join the two, {remedy}."
            )

    def _take_chat(self, record: Record, name: str) -> list[Turn] | None:
        """A list is a conversation, or under `turns` the questions of one, as MT-Bench has them."""
        items = list_in(record, name, '["Hello"]')
        if folded(name) == "turns" and items and all(isinstance(item, str) for item in items):
            if len(items) > 1:
                self._notify(f'{record.path}: only the first of each row\'s "{name}" is asked.')
                record.fields[f"all_{name}"] = items
            record.fields[name] = items[0]
            return None
        turns = parse_turns(record, name)
        del record.fields[name]
        return turns


def last_question(turns: list[Turn]) -> str:
    return next((text_of(turn) for turn in reversed(turns) if turn["role"] == "user"), "")


def _holds(record: Record, name: str) -> bool:
    value = record.fields.get(name)
    return not is_missing(value) and value not in ("", [])


def _holds_json(record: Record, name: str) -> bool:
    return record.text(name).lstrip().startswith("[")


def _history(record: Record) -> list[Turn]:
    """Earlier questions and answers, as pairs."""
    example = '[["Hello", "Hi"]]'
    names = [name for name in record.present(["history"]) if _holds(record, name)]
    pairs: list[Any] = list_in(record, names[0], example) if names else []
    if not all(isinstance(p, list) and list(map(type, p)) == [str, str] for p in pairs):
        raise record.error(f'"{names[0]}" must be a JSON list like {example}.')
    roles = ("user", "assistant")
    return [{"role": r, "content": c} for pair in pairs for r, c in zip(roles, pair, strict=True)]
