"""Which tokens carry meaning, and how alike they are, read from a pair's own files."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import takewhile
from operator import eq
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from conformative_server.sizing import WORD_WIDTH
from conformative_server.spread import Words
from conformative_server.vocabulary import Vocabulary

# Tokenizers number their tokens from the commonest. A word's weight rises from 0 to 1 between
# these ranks, which leaves out "the" and "and" with no list of any one language's.
COMMON, RARE = 100, 20_000
GRAMMAR = 300  # Words up to this rank are not steered, since a sentence has little choice of them.
# A reply that is drawn to these words of a prompt talks about the task, and does not do it.
TASK_WORDS = {
    *("write", "writing", "compose", "create", "generate", "describe", "tell", "give", "please"),
    *("prompt", "story", "poem", "essay", "text", "short", "user", "assistant", "system"),
}
# A reply is held back from these, and from the chat template's words, which a base likes to copy.
ALWAYS_FRAME, ROLES = {"prompt", "story"}, {"user", "assistant"}

_SAMPLE_SIZE = 16_384  # of the commonest tokens, for the mean and covariance
_CHUNK = 256  # rows of logits at once, as in a full batch
_PROBE = 0.05  # keeps logits small, where a soft-cap is linear


class Prompt(NamedTuple):
    topic_ids: list[int]  # less what the chat template adds and what only names the task
    frame: list[bool]  # which of the `frame_ids` to hold back
    reply_start: int  # Any tokens from here on are an incipit.


class Lexicon:
    def __init__(
        self,
        tokenizer: Any,  # the instruct's
        vocabulary: Vocabulary,
        head: Callable[[Tensor], Tensor],  # the base's hidden states -> its logits
        origin: Tensor,  # [hidden] zeros, of the type and device that `head` takes
        width: int,  # of the sampler's logits
    ) -> None:
        texts = _texts(tokenizer, vocabulary)[:width]
        texts += [""] * (width - len(texts))
        is_word = torch.tensor([any(map(str.isalpha, text)) for text in texts])
        starts_word = is_word & torch.tensor([not text[:1].islower() for text in texts])
        ranks = is_word.cumsum(0).where(is_word, torch.inf)
        weights = ((ranks / COMMON).log() / math.log(RARE / COMMON)).clamp(0, 1).where(is_word, 0)
        # Steering a word's later pieces would misspell it.
        is_steered = starts_word & (ranks > GRAMMAR)
        frequencies = 1 / ranks[: vocabulary.num_shared]  # Zipf's law
        vectors = _whitened(head, origin, frequencies.to(origin.device))
        vectors = pad(vectors, (0, 0, 0, width - len(vectors)))
        vectors *= weights.to(origin.device)[:, None]

        self._marker_ids = set(vocabulary.marker_ids)
        template = _empty_chat(tokenizer)
        self._template_ids = Counter(template)
        self._role_ids = template[self._after_markers(template) :]  # such as "assistant\n"
        self._texts = texts = [text.strip().lower() for text in texts]
        named = ALWAYS_FRAME | ROLES
        frame_ids = [i for i, text in enumerate(texts) if text in named or i in self._template_ids]
        self._frame_texts = [texts[i] for i in frame_ids]

        ids = (~is_steered).nonzero()[:, 0], torch.tensor(frame_ids, dtype=torch.int64)
        tables = vectors, weights, starts_word, is_steered.float(), *ids
        self.words = Words(*(table.to(origin.device) for table in tables))

    def read(self, prompt_ids: Sequence[int]) -> Prompt:
        start = self._after_markers(prompt_ids)
        start += sum(takewhile(bool, map(eq, prompt_ids[start:], self._role_ids)))
        texts, asked = self._texts, Counter(prompt_ids[:start])
        own = asked - self._template_ids
        added = {texts[i] for i in asked} - {texts[i] for i in own}
        return Prompt(
            topic_ids=[i for i in own if texts[i] not in TASK_WORDS],
            frame=[text in ALWAYS_FRAME or text in added for text in self._frame_texts],
            reply_start=start,
        )

    def _after_markers(self, ids: Sequence[int]) -> int:
        """Where a chat's last marker ends, or a plain text does."""
        ends = (i + 1 for i in reversed(range(len(ids))) if ids[i] in self._marker_ids)
        return next(ends, len(ids))


def _texts(tokenizer: Any, vocabulary: Vocabulary) -> list[str]:
    """Each shared token as it reads within a text, where its leading space is not dropped."""
    pairs = [[vocabulary.line_break_id, i] for i in range(vocabulary.num_shared)]
    control = set(vocabulary.control_ids)
    texts = tokenizer.batch_decode(pairs)
    return ["" if i in control else text[1:] for i, text in enumerate(texts)]


def _empty_chat(tokenizer: Any) -> list[int]:
    if not tokenizer.chat_template:
        return []
    turns = [{"role": "user", "content": "."}]  # A template may refuse a blank turn.
    return tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=False)


def _whitened(head: Callable[[Tensor], Tensor], origin: Tensor, frequencies: Tensor) -> Tensor:
    """The first tokens' output embeddings as unit vectors, with every axis counting alike in text.

    Raw embeddings mostly tell how common a token is. They are read through `head`, so that it does
    not matter how the weights are packed, quantised or spread over devices.
    """
    bias, shares = head(origin[None]), normalize(frequencies[:_SAMPLE_SIZE], p=1, dim=0)

    def along(directions: Tensor, count: int) -> Tensor:  # [count, len(directions)]
        def read(part: Tensor) -> Tensor:
            logits = head(part.to(origin.dtype))[:, :count] - bias[:, :count]
            return logits.sub_(logits[:, :_SAMPLE_SIZE].float() @ shares[:, None])

        return torch.cat([read(part) for part in directions.split(_CHUNK)]).T

    sample = along(torch.eye(len(origin), device=origin.device), len(shares)).float()
    variances, axes = torch.linalg.eigh(sample.T * shares @ sample)
    scales = _PROBE * variances[-WORD_WIDTH:].clamp(min=1e-6 * variances[-1] + 1e-30).rsqrt()
    return normalize(along((axes[:, -WORD_WIDTH:] * scales).T, len(frequencies))).contiguous()
