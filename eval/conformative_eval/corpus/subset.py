"""Choosing the prompts and stories, in one pass and with the stories on disk."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple

from conformative import UserError
from conformative_client.writer import replacing
from conformative_eval.corpus.cleaning import clean_prompt, detokenise, opens_with_commentary
from conformative_eval.models.tokens import Cutter
from conformative_eval.words import spaced

_CHARS_PER_TOKEN = 25  # generous, so that a story's opening always holds its incipit
_MIN_OPENING_CHARS = 500


class Recipe(NamedTuple):
    """The defaults are the paper's."""

    stories: int = 50  # kept of each prompt; one with fewer is dropped
    incipit_tokens: int = 20
    max_tokens: int = 500  # of `text`, after the incipit
    exclude: Sequence[str] = ()  # prompts, or phrases in them


class Tally(NamedTuple):
    num_prompts: int
    num_stories: int
    dropped: Counter[str]  # stories, by reason
    unused_exclusions: list[str]


def build(pairs: Iterable[tuple[str, str]], out: Path, recipe: Recipe, cutter: Cutter) -> Tally:
    """Write JSONL rows of `prompt`, `incipit`, `text` (cut to the budget) and `story` (whole)."""
    exclusions = {
        phrase: re.compile(rf"(?<!\w){re.escape(_words(phrase))}(?!\w)", re.IGNORECASE)
        for phrase in recipe.exclude
        if clean_prompt(phrase)
    }
    used: set[str] = set()

    @cache
    def prepare(raw_prompt: str) -> tuple[str, bool]:
        prompt, words = clean_prompt(raw_prompt), _words(raw_prompt) if exclusions else ""
        matches = [phrase for phrase, pattern in exclusions.items() if pattern.search(words)]
        used.update(matches)
        return prompt, bool(matches)

    dropped: Counter[str] = Counter()
    groups: dict[str, dict[int, int]] = defaultdict(dict)  # prompt -> story's hash -> its offset
    out.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryFile(dir=out.parent) as spool:
        for raw_prompt, story in pairs:
            prompt, excluded = prepare(raw_prompt)
            if not prompt:
                dropped["no prompt"] += 1
            elif excluded:
                dropped["an excluded prompt"] += 1
            elif reason := _unfit(story, recipe, cutter):
                dropped[reason] += 1
            elif hash(story) in groups[prompt]:
                dropped["a duplicate"] += 1
            elif len(groups[prompt]) == recipe.stories:
                dropped[f"beyond a prompt's first {recipe.stories}"] += 1
            else:
                groups[prompt][hash(story)] = spool.tell()
                spool.write(json.dumps(story).encode() + b"\n")

        full = {prompt: group for prompt, group in groups.items() if len(group) == recipe.stories}
        if not full:
            raise UserError(
                f"no prompt has {recipe.stories} usable stories; the most is "
                f"{max(map(len, groups.values()), default=0)}. Lower --stories."
            )
        num_stories = len(full) * recipe.stories
        too_few = f"a prompt with fewer than {recipe.stories}"
        dropped[too_few] = sum(map(len, groups.values())) - num_stories
        with replacing(out) as draft, draft.open("w", encoding="utf-8") as file:
            for prompt, group in full.items():
                for offset in group.values():
                    spool.seek(offset)
                    story = detokenise(json.loads(spool.readline()))
                    incipit = cutter.cut(story, recipe.incipit_tokens)
                    text = cutter.cut_after(incipit, story, recipe.max_tokens)
                    row = {"prompt": prompt, "incipit": incipit, "text": text, "story": story}
                    print(json.dumps(row, ensure_ascii=False), file=file)
    return Tally(len(full), num_stories, +dropped, [p for p in exclusions if p not in used])


def _words(prompt: str) -> str:
    return " ".join(spaced(clean_prompt(prompt)).split())


def _unfit(story: str, recipe: Recipe, cutter: Cutter) -> str | None:
    """Reads only the opening, since nearly every story is dropped later for its prompt."""
    if not story.strip():
        return "missing, or broken off"
    num_chars = max(_MIN_OPENING_CHARS, _CHARS_PER_TOKEN * recipe.incipit_tokens)
    opening = detokenise(story[:num_chars])
    if opens_with_commentary(opening):
        return "opens with commentary"
    if len(story) <= num_chars and cutter.cut(opening, recipe.incipit_tokens) == opening:
        return "no longer than an incipit"
    return None
