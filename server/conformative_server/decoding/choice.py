"""Which openings to keep: those that are unlike one another, likely, and to the point."""

from collections.abc import Sequence

import torch
from torch import Tensor

# docs/diverse.md says how these were chosen.
OPENING = 40  # tokens of a reply that are compared
SPARE = 1.5  # openings drawn for each sample, beyond its own, at spread 1
MIN_SAMPLES = 4  # Fewer get as many spares as this, since a small batch costs little more than one.
MIN_COST = 8  # tokens; a shorter reply still takes a place in the queue and reads the prompt
LIKELIHOOD = 0.1  # the similarity that one nat a token makes up for
FIDELITY = 0.4  # the similarity that taking up all of the request's words makes up for
REPEAT = 0.3  # the similarity at which more draws are worth their tokens


def choose(
    openings: Sequence[str],
    logprobs: Sequence[float],  # of each opening, for its mean token
    avoided: Sequence[str],
    count: int,
    request: str = "",
) -> tuple[list[int], bool]:
    """The `count` openings to keep, in their order, and whether one of them is a repeat.

    Similarity is the cosine between sets of byte trigrams, each weighted by its rarity among these
    texts, so that whatever the prompt or the language dictates counts for little. Fidelity is the
    share of the request's trigrams that an opening holds. Only those that another text holds too
    are counted, or one that just read the request back would win.
    """
    bags = [_trigrams(text) for text in (*openings, *avoided)]
    sizes = torch.tensor([len(bag) for bag in bags])
    starts, owners = [0, *sizes.cumsum(0).tolist()], torch.repeat_interleave(sizes)
    table, grams, holders = torch.cat(bags).unique(return_inverse=True, return_counts=True)
    weights = ((len(bags) + 1) / holders[grams].double()).log()
    weights /= owners.bincount(weights**2)[owners].sqrt()
    drawn = slice(starts[len(openings)])

    def similarity_to(text: int) -> Tensor:  # [len(openings)]
        vector, own = weights.new_zeros(len(holders)), slice(starts[text], starts[text + 1])
        vector[grams[own]] = weights[own]
        return owners[drawn].bincount(weights[drawn] * vector[grams[drawn]], len(openings))

    nearest = (sizes[: len(openings)] == 0).double()  # An empty reply adds nothing.
    for text in range(len(openings), len(bags)):
        nearest = nearest.maximum(similarity_to(text))
    asked = _trigrams(request)
    shares = (torch.isin(table, asked) & (holders > 1)).double() / max(len(asked), 1)
    fidelity = owners[drawn].bincount(shares[grams[drawn]], len(openings))
    merit = LIKELIHOOD * weights.new_tensor(logprobs) + FIDELITY * fidelity
    kept, has_repeat = [], False
    for _ in range(count):
        kept.append(best := int((merit - nearest).argmax()))
        has_repeat |= bool(nearest[best] > REPEAT)
        merit[best], nearest = -torch.inf, nearest.maximum(similarity_to(best))
    return sorted(kept), has_repeat


def _trigrams(text: str) -> Tensor:
    spaced = f" {' '.join(text.casefold().split())} ".encode()
    grams = {int.from_bytes(spaced[i : i + 3]) for i in range(len(spaced) - 2)}
    return torch.tensor([*grams], dtype=torch.int32)
