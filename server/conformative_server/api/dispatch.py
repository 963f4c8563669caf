"""Sends each request to the engine with its plan, or with `spread` to a contest."""

from collections import Counter
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

from vllm import SamplingParams
from vllm.v1.engine.async_llm import AsyncLLM

from conformative_server.api.contest import Contest, Stream
from conformative_server.engine.plan import KEY, Plan
from conformative_server.engine.search import Search
from conformative_server.engine.towers import Towers
from conformative_server.pair.config import is_pair


class Ticket(NamedTuple):
    """What the HTTP layer knows of a request, and vLLM's own arguments have no room for."""

    plan: Plan
    usage: Counter[str]  # filled in as the request runs
    caller: tuple[Any, ...] = ()
    address: str | None = None


ticket: ContextVar[Ticket] = ContextVar("ticket")
HAS_TICKET = {KEY: "ticket"}  # in `extra_args`, so that a lost one is an error


def generate(
    generate: Callable[..., Stream],
    engine: AsyncLLM,
    prompt: Any,
    sampling_params: SamplingParams,
    request_id: str,
    **rest: Any,
) -> Stream:
    start = partial(generate, engine, prompt, **rest)
    params, config = sampling_params, engine.model_config
    if not is_pair(config):
        return start(params, request_id)
    over_http = HAS_TICKET.items() <= (params.extra_args or {}).items()
    own = ticket.get() if over_http else Ticket(Plan.of(params, Towers.of(config)), Counter())
    if not own.plan.spread:
        return start(own.plan.attached_to(params), request_id)
    search = Search(params, own.plan, config, prompt)
    search.join(own.caller, own.address)
    return Contest(engine, search, start, own.usage).run(request_id)
