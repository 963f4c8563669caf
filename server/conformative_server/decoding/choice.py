"""Which openings to keep: those that are unlike one another, and likely. Needs only NumPy."""

from collections.abc import Sequence

import numpy as np

# docs/diverse.md says how these were chosen.
OPENING = 40  # tokens of a reply that are compared
SPARE = 1.5  # openings drawn for each sample, beyond its own, at spread 1
MIN_SAMPLES = 4  # Fewer get as many spares as this, since a small batch costs little more than one.
MIN_COST = 8  # tokens; a shorter reply still takes a place in the queue and reads the prompt
LIKELIHOOD = 0.1  # the similarity that one nat a token makes up for
REPEAT = 0.3  # the similarity at which more draws are worth their tokens


def choose(
    openings: Sequence[str],
    logprobs: Sequence[float],  # of each opening, for its mean token
    avoided: Sequence[str],
    count: int,
) -> tuple[list[int], bool]:
    """The `count` openings to keep, in their order, and whether one of them is a repeat.

    Similarity is the cosine between sets of byte trigrams, each weighted by its rarity among these
    texts, so that whatever the prompt or the language dictates counts for little.
    """
    bags = [_trigrams(text) for text in (*openings, *avoided)]
    sizes = np.array([len(bag) for bag in bags])
    starts, owners = np.append(0, sizes.cumsum()), np.arange(len(bags)).repeat(sizes)
    _, grams, holders = np.unique(np.concatenate(bags), return_inverse=True, return_counts=True)
    weights = np.log((len(bags) + 1) / holders[grams])
    weights /= np.sqrt(np.bincount(owners, weights**2))[owners]
    drawn = slice(starts[len(openings)])

    def similarity_to(text: int) -> np.ndarray:  # [len(openings)]
        vector, own = np.zeros(len(holders)), slice(starts[text], starts[text + 1])
        vector[grams[own]] = weights[own]
        return np.bincount(owners[drawn], weights[drawn] * vector[grams[drawn]], len(openings))

    nearest = (sizes[: len(openings)] == 0).astype(float)  # An empty reply adds nothing.
    for text in range(len(openings), len(bags)):
        nearest = np.maximum(nearest, similarity_to(text))
    merit, kept, has_repeat = LIKELIHOOD * np.array(logprobs), [], False
    for _ in range(count):
        kept.append(best := int((merit - nearest).argmax()))
        has_repeat |= bool(nearest[best] > REPEAT)
        merit[best], nearest = -np.inf, np.maximum(nearest, similarity_to(best))
    return sorted(kept), has_repeat


def _trigrams(text: str) -> np.ndarray:
    spaced = f" {' '.join(text.casefold().split())} "
    codes = np.frombuffer(spaced.encode(), np.uint8).astype(np.int32)
    return np.unique(codes[:-2] << 16 | codes[1:-1] << 8 | codes[2:])
