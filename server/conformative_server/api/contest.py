"""Runs a search on the server. Each candidate is an ordinary request, and losers are aborted."""

import asyncio
import math
from collections import Counter
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, field
from typing import Any

from vllm import RequestOutput
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.async_llm import AsyncLLM

from conformative_server.decoding.choice import MIN_COST, MIN_SAMPLES, OPENING
from conformative_server.engine.search import Opening, Search

Stream = AsyncGenerator[RequestOutput, None]


@dataclass(eq=False)
class Candidate:
    opening: Opening
    reader: asyncio.Task[None] = field(init=False)
    held: list[RequestOutput] = field(default_factory=list)  # not yet passed on
    index: int | None = None  # among the request's samples, once it is chosen


class Contest:
    """Chooses in rounds that fit the engine's batch, or early candidates would run on too far."""

    def __init__(
        self, engine: AsyncLLM, search: Search, start: Callable[..., Stream], usage: Counter[str]
    ) -> None:
        self._engine, self._search, self._start, self._usage = engine, search, start, usage
        self._events: asyncio.Queue[tuple[Candidate, Any]] = asyncio.Queue()
        self._drawn: list[Candidate] = []
        self._unread: set[Candidate] = set()  # whose openings the round waits for
        self._num_chosen = 0

    async def run(self, request_id: str) -> Stream:
        params, whole, num_finished = self._search.params, None, 0
        self._request_id = request_id
        try:
            chosen = self._next_round()
            while num_finished < params.n:
                candidate = await self._receive()
                if self._round and not self._unread:
                    chosen += self._decide()
                for ready in dict.fromkeys([*chosen, candidate]):
                    while ready.index is not None and ready.held:
                        output = ready.held.pop(0)
                        self._search.hand_over(output.outputs[0], ready.index)
                        self._usage["dropped_tokens"] -= len(output.outputs[0].token_ids)
                        num_finished += output.finished
                        output.request_id, output.finished = request_id, num_finished == params.n
                        if params.output_kind == RequestOutputKind.DELTA:
                            yield output
                        elif whole is None:
                            whole = output
                        else:
                            whole.add(output, aggregate=True)
                chosen = []
        finally:
            for candidate in self._drawn:
                candidate.reader.cancel()
        if whole:
            whole.outputs.sort(key=lambda sample: sample.index)
            yield whole

    def _next_round(self) -> list[Candidate]:
        """Start one, and return its samples if there is nothing to choose."""
        scheduler, n = self._engine.scheduler_config, self._search.params.n
        self._count = min(n - self._num_chosen, max(scheduler.max_num_seqs // 3, MIN_SAMPLES))
        self._room = (scheduler.max_num_queued_reqs or math.inf) - n
        num_spare = int(min(self._search.num_spare(self._count), self._room))
        if not self._drawn:  # Refuse all of it now, rather than a part later.
            self._engine.check_admission(n + num_spare)
        if not num_spare:
            self._count = n - self._num_chosen
        self._budget = num_spare * OPENING  # tokens
        self._round: list[Candidate] = []
        self._draw(self._count + num_spare)
        return [] if num_spare else self._keep(self._round)

    def _decide(self) -> list[Candidate]:
        """Short replies leave tokens over, which buy more draws while the best hold a repeat."""
        openings = [candidate.opening for candidate in self._round]
        best, has_repeat = self._search.choose(openings, self._count)
        cost = sum(opening.cost for opening in openings) / len(openings)
        most = min(self._budget / max(cost, MIN_COST), self._room)
        if has_repeat and (more := int(most) - (len(openings) - self._count)) >= MIN_SAMPLES:
            self._draw(more)
            return []
        return self._keep([self._round[i] for i in best])

    def _keep(self, chosen: list[Candidate]) -> list[Candidate]:
        for candidate in set(self._round).difference(chosen):
            candidate.reader.cancel()
        self._usage["dropped"] += len(self._round) - len(chosen)
        for candidate in chosen:
            candidate.index, self._num_chosen = self._num_chosen, self._num_chosen + 1
        self._search.keep([candidate.opening for candidate in chosen])
        self._round, self._unread = [], set()
        return chosen + (self._next_round() if self._num_chosen < self._search.params.n else [])

    def _draw(self, count: int) -> None:
        self._usage["drawn"] += count
        for number in range(len(self._drawn), len(self._drawn) + count):
            candidate = Candidate(self._search.opening())
            candidate.reader = asyncio.create_task(self._read(candidate, number))
            self._drawn.append(candidate)
        self._round += self._drawn[-count:]
        self._unread = set(self._drawn[-count:])

    async def _read(self, candidate: Candidate, number: int) -> None:
        params = self._search.candidate(number)
        params.output_kind = RequestOutputKind.DELTA
        try:
            async for output in self._start(params, f"{self._request_id}-{number}"):
                self._events.put_nowait((candidate, output))
        except Exception as error:
            self._events.put_nowait((candidate, error))

    async def _receive(self) -> Candidate:
        candidate, output = await self._events.get()
        if isinstance(output, Exception):
            raise output
        (part,) = output.outputs
        self._usage["dropped_tokens"] += len(part.token_ids)
        candidate.held.append(output)
        candidate.opening.read(part)
        if candidate.opening.is_whole:
            self._unread.discard(candidate)
        return candidate
