"""Retries, and backing off from a server that is full."""

import asyncio
import random
from collections.abc import Callable
from typing import Any

import httpx

from conformative_client.endpoint import Endpoint
from conformative_client.replies import Fatal, Rejected, Transient
from conformative_client.run import ServedModel

_MAX_BACKOFF_FACTOR = 30
_MAX_RETRY_AFTER_S = 900
_REPLIES_PER_REGAINED_SLOT = 8

type Parser[Result] = Callable[[httpx.Response], Result]  # may raise `Transient`


class Sender:
    """Sees requests through, with as many in flight as the server will take.

    A 429 while other requests are in flight says only that we sent too many. It costs a slot,
    which later replies win back, and not one of the sample's retries: otherwise a queue shorter
    than `concurrency` would fail samples on a healthy server.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        model: ServedModel | None,  # to look for again after a failure
        on_retry: Callable[[str], None],
    ) -> None:
        self._endpoint, self._model = endpoint, model
        self._server, self._on_retry = endpoint.server, on_retry
        self._slots = asyncio.Semaphore(self._server.concurrency)
        self._num_in_flight = self._num_withheld = self._num_replies = 0
        self._may_have_restarted = False

    async def send[Result](
        self, client: httpx.AsyncClient, path: str, body: Any, parse: Parser[Result]
    ) -> Result:
        """Raises `Rejected` if this request cannot succeed, and `Fatal` if none can."""
        num_failures = 0
        while True:
            try:
                return parse(await self._attempt(client, path, body))
            except Transient as error:
                num_failures += not isinstance(error, _Crowded)
                self._may_have_restarted |= error.status != 429
                if error.retry_after_s > _MAX_RETRY_AFTER_S:
                    raise Fatal(f"{error} (try in {error.retry_after_s:.0f} s)") from None
                if num_failures > self._server.retries:
                    kind = Fatal if isinstance(error, _Down) else Rejected
                    raise kind(f"{error} (tried {num_failures} times)") from None
                self._on_retry(str(error))
                await asyncio.sleep(max(error.retry_after_s, self._backoff_s(num_failures)))

    async def _attempt(self, client: httpx.AsyncClient, path: str, body: Any) -> httpx.Response:
        await self._slots.acquire()
        self._num_in_flight += 1
        num_freed = 1
        try:
            if self._model and self._may_have_restarted:
                await self._confirm_model(client, self._model)
            response = await self._endpoint.send(client, "POST", path, body)
            self._num_replies += 1
            if self._num_withheld and self._num_replies % _REPLIES_PER_REGAINED_SLOT == 0:
                num_freed = 2
            return response
        except Transient as error:
            if error.status != 429 or self._num_in_flight == 1:
                raise
            num_freed = 0
            raise _Crowded(str(error), error.status, error.retry_after_s) from None
        finally:
            self._num_in_flight -= 1
            self._num_withheld += 1 - num_freed
            for _ in range(num_freed):
                self._slots.release()

    async def _confirm_model(self, client: httpx.AsyncClient, model: ServedModel) -> None:
        """A server that restarts may give the same name to another model."""
        try:
            served = await self._endpoint.models(client)
        except Transient as error:
            raise _Down(str(error), error.status, error.retry_after_s) from None
        if model not in served:
            raise Fatal(f'the server came back with something else in place of "{model.id}"')
        self._may_have_restarted = False

    def _backoff_s(self, num_failures: int) -> float:
        factor = min(2 ** max(num_failures - 1, 0), _MAX_BACKOFF_FACTOR)
        return self._server.backoff_s * factor * random.uniform(0.75, 1.25)


class _Down(Transient):
    """Not even the list of models came."""


class _Crowded(Transient):
    """A 429 that our own other requests explain."""
