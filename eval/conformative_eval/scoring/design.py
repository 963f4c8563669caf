"""Which texts to score. Diversity grows with the number of texts, so compared sets get as many."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from conformative import UserError
from conformative_eval.texts import Text, prompt_key
from conformative_eval.words import count_words, first_words


class Design(NamedTuple):
    prompts: list[str]  # those that every set has
    grouped: list[str]  # those with `group_size` texts in every set
    group_size: int  # 1 when no prompt has several
    pool_size: int  # texts of each set, for the metrics across prompts
    notes: list[str]


def by_prompt(texts: Sequence[Text]) -> dict[str, list[int]]:
    """The rows of each prompt's texts."""
    rows = defaultdict(list)
    for row, text in enumerate(texts):
        rows[prompt_key(text.prompt)].append(row)
    return dict(rows)


def written(texts: Iterable[Text]) -> list[Text]:
    return [text for text in texts if text.text.strip()]


def subsample[Item](items: Sequence[Item], size: int) -> list[Item]:
    """Seeded by the length alone, so sets in the same order keep the same incipits."""
    if len(items) <= size:
        return list(items)
    return [items[row] for row in sorted(np.random.default_rng(0).permutation(len(items))[:size])]


def choose_design(sets: Mapping[str, Sequence[Text]]) -> Design:
    notes = []
    asked = [by_prompt(texts) for texts in sets.values()]
    prompts = [prompt for prompt in asked[0] if all(prompt in rows for rows in asked)]
    if not prompts:
        raise UserError(f"{', '.join(sets)} have no prompt in common, so cannot be compared.")
    if num_unshared := len(set().union(*asked)) - len(prompts):
        notes.append(f"Prompts left out because some set lacks them: {num_unshared}.")
    counts = []
    for name, texts in sets.items():
        rows = by_prompt(kept := written(texts))
        counts.append([len(rows.get(prompt, ())) for prompt in prompts])
        if not any(counts[-1]):
            raise UserError(f"{name}: every text is empty.")
        if num_empty := len(texts) - len(kept):
            notes.append(f"{name}: empty texts, which count only in `empty`: {num_empty}.")
    fewest = np.min(counts, axis=0)
    # The size that keeps the most texts, so one small group does not shrink all the others.
    sizes = np.unique(fewest[fewest > 1]).tolist()
    size = max(sizes, key=lambda size: size * (fewest >= size).sum(), default=1)
    grouped = [p for p, count in zip(prompts, fewest, strict=True) if count >= size > 1]
    if grouped and (np.array(counts) != size).any():
        notes.append(
            f"Groups differ in size, so diversity within a prompt uses {size} texts, drawn at "
            f"random, from each of the {len(grouped)} of {len(prompts)} prompts with that many."
        )
    return Design(prompts, grouped, size, int(np.sum(counts, axis=1).min()), notes)


def match_lengths(sets: Mapping[str, Sequence[Text]]) -> dict[str, list[Text]]:
    """Cut texts until every set has the same lengths in words, prompt by prompt.

    Each set's kth shortest text is cut to the shortest such text, which loses the least.
    """
    design = choose_design(sets)
    kept = {name: written(texts) for name, texts in sets.items()}
    rows = {name: by_prompt(texts) for name, texts in kept.items()}
    matched: dict[str, list[Text]] = {name: [] for name in sets}
    for prompt in design.grouped:
        groups = [
            sorted(
                (kept[name][row] for row in subsample(rows[name][prompt], design.group_size)),
                key=num_words,
            )
            for name in sets
        ]
        for peers in zip(*groups, strict=True):
            length = min(map(num_words, peers))
            for name, text in zip(sets, peers, strict=True):
                matched[name].append(_cut(text, length))
    return matched


def num_words(text: Text) -> int:
    return count_words(text.text)


def cut_to_longest(
    reference: Sequence[Text], sets: Mapping[str, Sequence[Text]]
) -> tuple[list[Text], int]:
    """References under the samples' budget, as far as the texts alone show it, and that budget."""
    longest = max(num_words(text) for texts in sets.values() for text in texts)
    return [_cut(text, longest) for text in reference], longest


def _cut(text: Text, length: int) -> Text:
    return text._replace(text=first_words(text.text, length))
