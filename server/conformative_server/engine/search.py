"""What a request with `spread` draws, and what it compares. The server and `offline` share this."""

from collections import deque
from collections.abc import Sequence
from typing import Any, Self

from cachetools import LRUCache
from vllm import CompletionOutput, SamplingParams
from vllm.config import ModelConfig
from vllm.renderers.inputs.preprocess import extract_prompt_components

from conformative.options import MAX_AVOIDED
from conformative_server.decoding.choice import MIN_SAMPLES, OPENING, SPARE, choose
from conformative_server.decoding.roles import Vocabulary
from conformative_server.engine.plan import Plan
from conformative_server.engine.towers import Towers

MEMORY = 65_536  # openings, over all callers
_groups: LRUCache[int, deque["Opening"]] = LRUCache(MEMORY, getsizeof=lambda group: len(group) + 1)


class Opening:
    """The first tokens of a reply, less its reasoning. It fills as the reply is written."""

    def __init__(self, vocabulary: Vocabulary, state: int) -> None:
        """`state` is where the prompt leaves `vocabulary.spans`."""
        self._vocabulary, self._state = vocabulary, state
        self.token_ids: list[int] = []
        self.logprob, self.cost, self.is_whole = 0.0, 0, False

    def read(self, part: CompletionOutput) -> Self:
        for token, logprobs in zip(part.token_ids, part.logprobs or (), strict=False):
            if len(self.token_ids) == OPENING:
                break
            self.cost += 1
            before, spans = self._state, self._vocabulary.spans
            self._state = spans.after([token], before) if spans else 0
            if not (before % 2 or self._state % 2 or token in self._vocabulary.control_ids):
                self.token_ids.append(token)
                self.logprob += logprobs[token].logprob
        self.is_whole = part.finished() or len(self.token_ids) == OPENING
        return self


class Search:
    def __init__(
        self, params: SamplingParams, plan: Plan, config: ModelConfig, prompt: Any
    ) -> None:
        self.params, self._plan, self._towers = params, plan, Towers.of(config)
        self._ordinary = plan.model_copy(update={"spread": 0.0, "avoid": []})
        self._prompt_ids = extract_prompt_components(config, prompt).token_ids or []
        spans = self._towers.vocabulary.spans
        self._state = spans.after(self._prompt_ids) if spans else 0
        self._earlier: deque[Opening] = deque(maxlen=MAX_AVOIDED)
        self._key: int | None = None
        self._has_siblings = params.n > 1 or bool(plan.avoid)

    def join(self, caller: tuple[Any, ...], address: str | None) -> None:
        """Meet the caller's earlier replies in its group, or if unseeded in this conversation."""
        if self._plan.group:
            self._key = hash((caller, self._plan.group))
        elif self.params.seed is None:
            self._key = hash((caller, address, *self._prompt_ids))
        if self._key is not None:
            self._has_siblings |= self._key in _groups
            self._earlier = _groups.setdefault(self._key, self._earlier)

    def num_spare(self, count: int) -> int:
        has_choice = self._has_siblings and self.params.temperature > 0
        return has_choice * max(1, round(self._plan.spread * SPARE * max(count, MIN_SAMPLES)))

    def candidate(self, first: int, n: int = 1) -> SamplingParams:
        """The parameters of `n` ordinary samples. The first `params.n` are plain sampling's."""
        own = self._ordinary.attached_to(self.params)
        own.n, own.skip_clone = n, False
        own.seed = None if own.seed is None else (own.seed + first + 2**63) % 2**64 - 2**63
        own.logprobs = 0 if own.num_logprobs is None else own.logprobs
        return own

    def opening(self) -> Opening:
        return Opening(self._towers.vocabulary, self._state)

    def choose(self, openings: Sequence[Opening], count: int) -> tuple[list[int], bool]:
        decode = self._towers.tokenizer.decode
        texts = [decode(opening.token_ids) for opening in openings]
        # Of a text that came with the request, as much as the longest opening.
        avoided = [text[: max(map(len, texts))] for text in self._plan.avoid]
        avoided += [decode(opening.token_ids) for opening in self._earlier]
        logprobs = [opening.logprob / (len(opening.token_ids) or 1) for opening in openings]
        return choose(texts, logprobs, avoided, count, self.request())

    def request(self) -> str:
        """The end of the user's last message. To take up an earlier reply would be to repeat it."""
        before, after = self._towers.vocabulary.user_turn
        text = self._towers.tokenizer.decode(self._prompt_ids[-2 * OPENING :])
        return (text.rpartition(before)[2] if before else text).removesuffix(after)

    def keep(self, openings: Sequence[Opening]) -> None:
        self._earlier += openings
        if self._key is not None:
            _groups[self._key] = self._earlier  # so that its size is counted again

    def hand_over(self, part: CompletionOutput, index: int) -> None:
        part.index = index
        if self.params.num_logprobs is None:
            part.logprobs = part.cumulative_logprob = None
