"""What a row answers, in the shapes that generators and data sets have."""

import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from conformative_client import Prompt, Record, read_records
from conformative_client.containers import Source
from conformative_client.containers.header import folded
from conformative_client.conversations import Turn, list_in, parse_turns, text_of
from conformative_client.endings import Ending, ending_of
from conformative_client.notices import notify
from conformative_client.prompts import unpack_batch_line
from conformative_client.questions import CHATS, QuestionReader, last_question
from conformative_client.records import no_column
from conformative_client.spreadsheet import is_export
from conformative_client.values import is_missing
from conformative_eval.texts import Text, asked_by

_REMEDY = ", or name it with --text-field"
_SINGLES = ("response", "completion", "output", "answer", "generation", "generated_text")
_LISTS = ("generations", "responses", "completions", "outputs", "choices")
_GAPS = ("NaN", "nan", "<NA>", "#N/A")  # a missing value, once a table has been saved as text
_ENDED = {Ending.WHOLE: True, Ending.CUT_OFF: False}

_Reply = tuple[str | None, str]  # the text, if there is one, and its finish reason


class Answer(NamedTuple):
    record: Record
    text: Text
    fault: str  # why it is no text to score, if it is not


class AnswerReader:
    """Reads one source. Samples, as a run folder and `export` hold them, need no field named."""

    def __init__(
        self,
        prompt_field: str = "prompt",
        text_field: str | None = None,
        requests: Mapping[str, Prompt] | None = None,  # by id, for batch output
        own: Sequence[str] = ("text", "story"),  # our own columns, the preferred one first
    ) -> None:
        self._questions, self._samples = QuestionReader(prompt_field), QuestionReader()
        self._text_field, self._requests, self._own = text_field, requests, own
        self._names = [name for name in (*own, *_SINGLES, *_LISTS) if name != folded(prompt_field)]
        self._notify = cache(notify)

    def read(self, source: Source, split: str | None = None) -> Iterator[Answer]:
        columns = (self._text_field or self._own[0], "messages")
        optional = (self._questions.field, "incipit", "finish_reason", "custom_id")
        aliases = (*self._names, *CHATS)
        for record in read_records(
            source, columns, optional, _REMEDY, aliases=aliases, split=split
        ):
            yield from self._answers(record)

    def _answers(self, record: Record) -> Iterator[Answer]:
        is_sample, found = is_export(record.fields), list(record.fields)
        name = ("text" if "text" in found else None) if is_sample else self._column(record)
        replies = _replies(record, name) if name else None
        asked, last_turn = self._question(record, self._samples if is_sample else self._questions)
        if replies is None:
            if last_turn is None:
                raise record.error(no_column(self._own[0], found, _REMEDY))
            replies = [(text_of(last_turn), record.text("finish_reason"))]
        elif last_turn and not all((t or "").startswith(text_of(last_turn)) for t, _ in replies):
            self._notify(
                f'{record.path}: the text is "{name}", and not the assistant\'s last turn. For '
                "that turn, name its conversation with --text-field."
            )
        incipit = record.text("incipit")
        for reply, reason in replies:
            ending, words = ending_of(reason), _normal(reply or "")
            fault = ""
            if ending in (Ending.BROKEN, Ending.WITHHELD):
                fault = f"finish_reason {reason}"
            elif reply is None or (reply in _GAPS and not is_sample):
                fault = "no text"
            opening = incipit if words.startswith(incipit) else ""
            text = asked._replace(text=words, incipit=opening, ended=_ENDED.get(ending))
            yield Answer(record, text, fault)

    def _column(self, record: Record) -> str | None:
        """Goes by the names alone, since an empty cell is no reason to take another column."""
        if self._text_field:
            if self._text_field not in record.fields:
                raise record.error(no_column(self._text_field, record.fields, _REMEDY))
            return self._text_field
        spelled = {folded(name): name for name in record.fields}
        own = [spelled[name] for name in self._own if name in spelled and name in self._names]
        others = [spelled[n] for n in self._names if n in spelled and n not in self._own]
        names = own[:1] + others
        if len(names) > 1:
            both = f'both "{names[0]}" and "{names[1]}" could be the text'
            if not (own and "prompt" in spelled):
                raise record.error(f"{both}. Name one with --text-field.")
            self._notify(f"{record.path}: {both}. The first is read; see --text-field.")
        return names[0] if names else None

    def _question(self, record: Record, reader: QuestionReader) -> tuple[Text, Turn | None]:
        """What was asked, and the assistant's turn if the conversation ends with one."""
        unpack_batch_line(record)
        if "custom_id" in record.fields and not reader.finds(record):
            return self._request(record), None
        text, turns, _ = reader.take(record)
        last_turn = turns.pop() if turns and turns[-1]["role"] == "assistant" else None
        asked = asked_by(Prompt(text or last_question(turns or []), messages=turns))
        return asked._replace(prompt=_normal(asked.prompt)), last_turn

    def _request(self, record: Record) -> Text:
        """Batch output has the id of each request, and not its prompt."""
        id_ = record.text("custom_id")
        if self._requests is None:
            return Text(id_, "", has_prompt=False)
        if id_ not in self._requests:
            raise record.error(f'the file given with --prompts has no request "{id_}".')
        return asked_by(self._requests[id_])


def _normal(text: str) -> str:
    """The same wherever in a row it lay, and without the lone surrogates that JSON allows."""
    return unicodedata.normalize("NFC", text).encode(errors="replace").decode()


def _replies(record: Record, name: str) -> list[_Reply]:
    value, reasons = record.fields[name], record.fields.get("finish_reason")
    if isinstance(value, str) and value.strip() and folded(name) in (*_LISTS, *CHATS, "messages"):
        value = list_in(record, name, '["One text", "Another"]')
    if isinstance(value, dict):  # a server's reply, as it is or within a line of batch output
        if value.get("status_code", 200) != 200:
            return [(None, "")]
        body = value.get("body", value)
        value = body.get("choices", [value]) if isinstance(body, dict) else None
    if not isinstance(value, list):
        value = [value]
    elif any(isinstance(item, dict) and item.keys() & {"role", "from"} for item in value):
        turn = parse_turns(record._replace(fields={name: value}), name, needs_user=False)[-1]
        value = [text_of(turn) if turn["role"] == "assistant" else None]
    reasons = record.fields.get("finish_reasons", reasons)
    if not isinstance(reasons, list):
        reasons = [reasons] * len(value)
    if len(reasons) != len(value):
        raise record.error(f'"{name}" has {len(value)} texts, but {len(reasons)} finish reasons.')
    pairs = zip(value, reasons, strict=True)
    return [_reply(record, name, item, reason) for item, reason in pairs] or [(None, "")]


def _reply(record: Record, name: str, item: Any, reason: Any) -> _Reply:
    """`item` is a text, or one of a server's choices."""
    if isinstance(item, dict):
        reason = item.get("finish_reason", reason)
        message = item.get("message")
        if isinstance(message, dict):
            item = message.get("content")
        elif keys := [key for key in ("text", "content", "generated_text") if key in item]:
            item = item[keys[0]]
    cells = record._replace(fields={name: item, "finish_reason": reason})
    return None if is_missing(item) else cells.text(name), cells.text("finish_reason")
