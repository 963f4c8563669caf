"""What to ask for: prompts, from a file, a table or Python."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

from conformative import UserError
from conformative_client.containers import Source, name_of, peeked
from conformative_client.conversations import Turn, is_only_text, text_of
from conformative_client.questions import REMEDY, QuestionReader, last_question
from conformative_client.records import Record, read_records
from conformative_client.settings import Format
from conformative_client.values import is_json

LastReply = Literal["replace", "continue"]  # what to do with a chat that ends in an answer

_OPTIONAL = ("id", "custom_id", "incipit", "base_prompt")
_BATCH_FORMATS: dict[str, Format] = {
    "/v1/chat/completions": "chat",
    "/v1/completions": "completion",
}
_NOTHING: dict[str, Any] = {}  # shared, since a million empty dicts take 64 MB


@dataclass(frozen=True, slots=True)
class Prompt:
    """One input. Several may share a `prompt` and differ in `incipit`."""

    prompt: str  # fills the template; beside `messages`, it only labels the samples
    id: str = ""  # unique in a run; by default the prompt's position, from 1
    incipit: str = ""  # the reply's opening words, which the model continues
    messages: list[Turn] | None = None  # a conversation, sent without a template
    base_prompt: str = ""  # what the base model reads instead of the prompt, before the incipit
    columns: dict[str, Any] = field(default_factory=dict)  # copied to each sample
    body: Mapping[str, Any] = field(default_factory=dict)  # request fields; they beat the settings
    format: Format | None = None  # beats the settings' format
    place: str = field(default="", compare=False)  # file and line, for messages
    origin: tuple[str, str] | None = field(default=None, compare=False)  # its column, and the text

    def error(self, problem: str) -> UserError:
        return UserError(f"{self.place or f'prompt {self.id}'}: {problem}")

    def own_columns(self) -> dict[str, Any]:
        """`columns`, and the one that the prompt came from."""
        return dict([self.origin]) | self.columns if self.origin else self.columns

    def bare(self) -> "Prompt":
        """Its own column alone, without the input, history or system prompt that lay beside it."""
        return replace(self, prompt=self.origin[1], messages=None) if self.origin else self


def read_prompts(
    path: Source,
    prompt_field: str = "prompt",
    *,
    last_reply: LastReply | None = None,
    split: str | None = None,
) -> list[Prompt]:
    """Read and check every prompt of a file, data set or table; see `read_records`."""
    if last_reply not in (None, *get_args(LastReply)):
        raise UserError(f'last_reply is {last_reply!r}, but must be "replace" or "continue".')
    reader = QuestionReader(prompt_field)
    columns = (prompt_field, "messages", "body")
    records = read_records(path, columns, _OPTIONAL, REMEDY, aliases=reader.aliases, split=split)
    prompts = identify(
        _parse(record, str(position), reader, last_reply)
        for position, record in enumerate(records, 1)
    )
    if not prompts:
        raise UserError(f"{name_of(path)}: it holds no prompts.")
    return prompts


def as_prompts(source: Source) -> list[Prompt]:
    """Prompts and strings as they are, and anything else as `read_prompts` reads it."""
    first, source = peeked(source)
    return identify(source) if isinstance(first, Prompt | str) else read_prompts(source)


def identify(prompts: Iterable[Prompt | str]) -> list[Prompt]:
    """Give each prompt that has no id its position, and refuse an id used twice."""
    by_id: dict[str, Prompt] = {}
    for position, item in enumerate(prompts, 1):
        prompt = Prompt(item) if isinstance(item, str) else item
        if not isinstance(prompt, Prompt) or not isinstance(prompt.prompt, str):
            raise UserError(f"prompt {position}: expected a text, but got {item!r:.60}.")
        if not prompt.id:
            prompt = replace(prompt, id=str(position))
        if first := by_id.get(prompt.id):
            where = first.place or "an earlier prompt"
            raise prompt.error(f'{where} has the id "{prompt.id}" too. Give each its own.')
        by_id[prompt.id] = prompt
    return list(by_id.values())


def input_hash(prompts: Iterable[Prompt]) -> str:
    """SHA-256 of the content, so a file saved again in another way keeps its hash."""
    digest, encode = hashlib.sha256(), json.JSONEncoder(sort_keys=True, ensure_ascii=False).encode
    for p in prompts:
        content = (p.id, p.prompt, p.incipit, p.messages, p.base_prompt, p.columns, p.body)
        try:
            digest.update(encode((*content, p.format)).encode())
        except (TypeError, ValueError, RecursionError) as error:
            what = next((f'"{k}"' for k, v in p.columns.items() if not is_json(v)), "a value")
            raise p.error(f"{what} cannot be stored as JSON ({error}). Leave it out.") from None
    return digest.hexdigest()


def unpack_batch_line(record: Record) -> tuple[dict[str, Any], Format | None]:
    """Move the prompt of an OpenAI batch line up into its fields, and return what is left."""
    fields = record.fields
    if not isinstance(fields.get("body"), dict):
        return _NOTHING, None
    body = fields.pop("body")
    url = fields.pop("url", "/v1/chat/completions" if "messages" in body else "/v1/completions")
    if str(url) not in _BATCH_FORMATS:
        raise record.error(f'"url" is {url}, but must be {" or ".join(_BATCH_FORMATS)}.')
    fields.pop("method", None)
    body.pop("model", None)  # a run has one model, and the file may have been written for another
    fields["prompt"] = body.pop("prompt", None)
    fields["messages"] = body.pop("messages", None)
    return body, _BATCH_FORMATS[url]


def _parse(
    record: Record, position: str, reader: QuestionReader, last_reply: LastReply | None
) -> Prompt:
    def take_text(name: str) -> str:
        text = record.text(name)
        record.fields.pop(name, None)
        return text

    body, format_ = unpack_batch_line(record)
    id_ = take_text("id" if "id" in record.fields else "custom_id") or position
    incipit, base_prompt = take_text("incipit"), take_text("base_prompt")
    text, messages, origin = reader.take(record)
    if messages and messages[-1]["role"] == "assistant":
        meaning = last_reply or ("continue" if body.get("continue_final_message") else None)
        incipit = _take_reply(record, messages, incipit, meaning)
    if messages:
        text = text or last_question(messages)
        if is_only_text(messages[-1]) and not text_of(messages[-1]).strip():
            raise record.error("the conversation's last turn is empty. Fill it in or remove it.")
    elif not text.strip():
        raise record.error(f'"{reader.field}" is empty. Fill it in or remove the row.')
    columns = dict(record.fields)  # a dict never shrinks, but its copy does
    return Prompt(
        text, id_, incipit, messages, base_prompt, columns, body, format_, record.place, origin
    )


def _take_reply(record: Record, turns: list[Turn], incipit: str, meaning: LastReply | None) -> str:
    """Remove the assistant's last turn, and return the incipit."""
    reply = text_of(turn := turns.pop())
    if not reply and is_only_text(turn):  # a blank to fill, under either meaning
        return incipit
    if meaning is None:
        raise record.error(
            "the conversation ends with the assistant's turn. To answer again, add --last-reply "
            "replace. To go on from its words, add --last-reply continue. (In Python and in a "
            "study's [data], that is last_reply.)"
        )
    if meaning == "replace":
        while turns[-1]["role"] == "assistant":
            reply = f"{text_of(turns.pop())}\n\n{reply}"
        record.fields.setdefault("replaced_reply", reply)
        return incipit
    if incipit:
        raise record.error('the conversation ends with an assistant turn, so drop it or "incipit".')
    return reply
