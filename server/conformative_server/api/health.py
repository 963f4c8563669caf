"""Fails the probes when the engine is stuck. vLLM's own check sees only that its process lives."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

from conformative_server.api.limits import setting

STALL_VARIABLE = "CONFORMATIVE_STALL_S"
DEFAULT_STALL_S = 120  # A GPU's slowest step, which compiles a kernel, should be well below this.
INTERVAL_S = 1


class Heartbeat:
    """Keeps asking every engine a question that it answers between steps, or at once if idle.

    Tokens would be a poor sign of life: a long prompt yields none for many steps, and requests that
    give up leave a stuck engine looking idle. Guarded by test_a_stopped_engine_fails_the_probes.
    """

    def __init__(self, engine_client: Any) -> None:
        self.engines = engine_client.engine_core
        self.limit_s = setting(STALL_VARIABLE, DEFAULT_STALL_S)
        self.asked_at: float | None = None

    @property
    def stalled(self) -> bool:
        return self.asked_at is not None and time.monotonic() - self.asked_at > self.limit_s

    @asynccontextmanager
    async def beating(self) -> AsyncIterator[None]:
        await self._ask()  # If vLLM no longer understands the question, start-up fails.
        task = asyncio.create_task(self._keep_asking())
        try:
            yield
        finally:
            task.cancel()

    async def _keep_asking(self) -> None:
        while True:
            await asyncio.sleep(INTERVAL_S)
            with suppress(Exception):  # from a dead or ending engine, which the probes show anyway
                await self._ask()

    async def _ask(self) -> None:
        self.asked_at = self.asked_at or time.monotonic()
        await self.engines.call_utility_all_async("is_sleeping")
        self.asked_at = None
