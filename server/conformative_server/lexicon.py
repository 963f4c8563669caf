"""Which tokens carry meaning, and how alike they are, read from a pair's own files."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from conformative_server.vocabulary import Vocabulary

WIDTH = 1024  # of a vector, at most
# Tokenizers number their tokens from the commonest. A word's weight rises from 0 to 1 between
# these ranks, which leaves out "the" and "was" with no list of any one language's.
COMMON, RARE = 300, 2000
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

        self.weights = weights.to(origin.device)  # [vocab]
        self.starts_word = starts_word.to(origin.device)  # [vocab] bool
        # Steering a word's later pieces would misspell it.
        self.is_steered = (self.starts_word & (self.weights > 0)).float()  # [vocab]
        self.unsteered_ids = (self.is_steered == 0).nonzero()[:, 0]
        frequencies = 1 / ranks[: vocabulary.num_shared]  # Zipf's law
        vectors = _whitened(head, origin, frequencies.to(origin.device))
        self.vectors = pad(vectors, (0, 0, 0, width - len(vectors)))  # [vocab, at most WIDTH]
        self.vectors *= self.weights[:, None]

        self._words = words = [text.strip().lower() for text in texts]
        self._template_ids = Counter(_empty_chat(tokenizer))
        named = ALWAYS_FRAME | ROLES
        ids = [i for i, word in enumerate(words) if word in named or i in self._template_ids]
        self.frame_ids = torch.tensor(ids, dtype=torch.int64, device=origin.device)
        self._frame_words = [words[i] for i in ids]

    def topic(self, prompt_ids: Sequence[int]) -> list[int]:
        """The prompt's tokens, less what the chat template adds and what only names the task."""
        return [i for i in self._own(prompt_ids) if self._words[i] not in TASK_WORDS]

    def frame(self, prompt_ids: Sequence[int]) -> list[bool]:
        """Which `frame_ids` to hold back: not those that the prompt lacks, or has of its own."""
        added = {self._words[i] for i in prompt_ids}
        added -= {self._words[i] for i in self._own(prompt_ids)}
        return [word in ALWAYS_FRAME or word in added for word in self._frame_words]

    def _own(self, prompt_ids: Sequence[int]) -> Iterable[int]:
        return Counter(prompt_ids) - self._template_ids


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
    return tokenizer.apply_chat_template(turns, return_dict=False)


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
    scales = _PROBE * variances[-WIDTH:].clamp(min=1e-6 * variances[-1] + 1e-30).rsqrt()
    return normalize(along((axes[:, -WIDTH:] * scales).T, len(frequencies))).contiguous()
