"""Which tokens carry meaning, and how alike they are, read from a pair's own files."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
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

_SAMPLE_SIZE = 16_384  # tokens, for the covariance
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
        starts_word = torch.tensor([not text[:1].islower() for text in texts])
        weights = ((is_word.cumsum(0) / COMMON).log() / math.log(RARE / COMMON)).clamp(0, 1)
        weights = weights.where(is_word, 0)

        self.weights = weights.to(origin.device)  # [vocab]
        # Steering a word's later pieces would misspell it.
        self.unsteered_ids = ((weights == 0) | ~starts_word).nonzero()[:, 0].to(origin.device)
        vectors = _whitened(head, origin, min(vocabulary.num_shared, width))
        self.vectors = pad(vectors, (0, 0, 0, width - len(vectors)))  # [vocab, at most WIDTH]
        self.vectors *= self.weights[:, None]

        self._task_ids = {i for i, text in enumerate(texts) if text.strip().lower() in TASK_WORDS}
        self._template_ids = Counter(_empty_chat(tokenizer))

    def topic(self, prompt_ids: Iterable[int]) -> set[int]:
        """The prompt's tokens, less what the chat template adds and what only names the task."""
        return (Counter(prompt_ids) - self._template_ids).keys() - self._task_ids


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


def _whitened(head: Callable[[Tensor], Tensor], origin: Tensor, count: int) -> Tensor:
    """The first `count` tokens' output embeddings as unit vectors, with every axis counting alike.

    Raw embeddings mostly tell how common a token is. They are read through `head`, so that it does
    not matter how the weights are packed, quantised or spread over devices.
    """
    bias = head(origin[None])

    def along(directions: Tensor, step: int) -> Tensor:  # [count / step, len(directions)]
        def read(part: Tensor) -> Tensor:
            logits = head(part.to(origin.dtype))[:, :count:step] - bias[:, :count:step]
            return logits - logits.mean(-1, keepdim=True)

        return torch.cat([read(part) for part in directions.split(_CHUNK)]).T

    sample = along(torch.eye(len(origin), device=origin.device), -(-count // _SAMPLE_SIZE))
    variances, axes = torch.linalg.eigh(sample.float().T.cov())
    scales = _PROBE * variances[-WIDTH:].clamp(min=1e-6 * variances[-1] + 1e-30).rsqrt()
    return normalize(along((axes[:, -WIDTH:] * scales).T, 1)).contiguous()
