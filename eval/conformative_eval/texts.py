"""What gets scored: a text with its prompt."""

from typing import NamedTuple

from conformative_client import Prompt
from conformative_client.conversations import text_of, transcript


class Text(NamedTuple):
    prompt: str  # of a conversation, all its turns
    text: str  # with its incipit
    incipit: str = ""
    ended: bool | None = None  # by itself, before the token limit; None when not known
    turns: tuple[tuple[str, str], ...] = ()  # each role and its words, if there are several
    has_prompt: bool = True  # or else `prompt` is only the id of its request


def asked_by(prompt: Prompt) -> Text:
    """An empty text, which answers `prompt`."""
    messages = prompt.messages or []
    turns = tuple((turn["role"], text_of(turn)) for turn in messages if len(messages) > 1)
    return Text(transcript(prompt.prompt, messages), "", turns=turns)


def prompt_key(prompt: str) -> str:
    """Prompts that differ only in white space are one prompt."""
    return " ".join(prompt.split())
