"""The jobs. Every system gets the same token ids and must make the same number of new ones."""

import random
import re
from dataclasses import dataclass
from typing import Any, Self

from conformative import UserError

TOP_P = 0.95
INCIPIT_TOKENS = 20
LONG_PROMPT_TOKENS = 2000
CHAT_TURNS = 3
PACE_STEPS = 5  # a run that stops early is projected at the median pace of its last so many

_TASK = (
    "Writing prompt: The last lighthouse keeper on the coast gets a letter, dated forty years from "
    "now, that asks for the lamp to stay dark tonight.\n\nWrite a story"
)
_WHO = ("The keeper", "A girl", "Her brother", "The ferryman", "An old dog", "Nobody")
_WHAT = ("waited", "found a key", "heard singing", "lit a fire", "lost the map", "fell asleep")
_WHERE = ("by the door", "on the stairs", "in the fog", "under the pier", "before dawn", "at sea")
_SLOT = "@@@"


@dataclass(frozen=True)
class Job:
    prompts: list[list[int]]  # all of one length, so that a batch needs no padding
    follow_ups: list[list[int]]  # each comes after a reply, and asks for another
    new_tokens: int  # in each reply
    gamma: float

    @property
    def context(self) -> int:
        """The tokens of one conversation."""
        turns = self.prompts[0], *self.follow_ups
        return sum(len(turn) + self.new_tokens for turn in turns)


@dataclass(frozen=True)
class Reply:
    token_ids: list[int]
    arrivals_s: list[float]  # of each token, counted from the request


@dataclass(frozen=True)
class Cell:
    concurrency: int
    new_tokens: int
    kind: str = ""

    @classmethod
    def parse(cls, text: str) -> Self:
        match = re.fullmatch(r"([1-9]\d{0,3})x([2-9]|[1-9]\d{1,4})(?::(long|chat))?", text.lower())
        if not match:
            raise UserError(
                f"{text!r} is no cell. Write REQUESTSxTOKENS with 2 tokens or more, like 50x128, "
                "1x128:long or 8x128:chat."
            )
        return cls(int(match[1]), int(match[2]), match[3] or "")

    def __str__(self) -> str:
        return f"{self.concurrency}x{self.new_tokens}:{self.kind}".rstrip(":")

    def job(self, tokenizer: Any, gamma: float) -> Job:
        """Stories that share a task and differ from their first words on, as in the paper.

        A long prompt has notes of its own ahead of the task, so no cache can spare reading it.
        """

        def encode(text: str) -> list[int]:
            return tokenizer.encode(text, add_special_tokens=False)

        def around_slot(*contents: str) -> list[list[int]]:
            roles = ("user", "assistant")
            chat = [{"role": roles[i % 2], "content": text} for i, text in enumerate(contents)]
            text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
            return [encode(part) for part in text.split(_SLOT)]

        if not tokenizer.chat_template:
            raise UserError(f"{tokenizer.name_or_path} has no chat template. Name a tuned model.")
        head, task = around_slot(_SLOT + _TASK)
        room = LONG_PROMPT_TOKENS - len(head) - len(task) - INCIPIT_TOKENS
        notes = room if self.kind == "long" else 0
        diaries = (encode(_diary(day, notes + INCIPIT_TOKENS)) for day in range(self.concurrency))
        prompts = [head + own[:notes] + task + own[:INCIPIT_TOKENS] for own in diaries]
        _, follow_up = around_slot(_TASK, _SLOT, "Go on, and bring in someone new.")
        follow_ups = [follow_up] * (CHAT_TURNS - 1) if self.kind == "chat" else []
        return Job(prompts, follow_ups, self.new_tokens, gamma)


def shared_length(prompts: list[list[int]]) -> int:
    """How many leading tokens all prompts have in common, short of the last."""
    columns = enumerate(zip(*prompts, strict=True))
    return next((i for i, column in columns if len(set(column)) > 1), len(prompts[0]) - 1)


def _diary(day: int, min_words: int) -> str:
    choose = random.Random(day).choice
    lines = (f"{choose(_WHO)} {choose(_WHAT)} {choose(_WHERE)}." for _ in range(min_words // 4))
    return f"Day {day + 1}. {' '.join(lines)}"
