"""The systems under test. Each is a group of processes that is frozen while it is not timed."""

import asyncio
import json
import os
import signal
import subprocess
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict

import aiohttp
import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from conformative.processes import Child, LocalServer, signal_group
from conformative_server.commands.bench.streaming import stream
from conformative_server.commands.bench.workload import Job, Reply
from conformative_server.environment import CPU_RUNTIME


class System[Program: Child](ABC):
    unset: tuple[str, ...] = ("VLLM_API_KEY",)  # variables that it must not inherit
    may_stop_early = False

    def __init__(self, name: str, command: list[str]) -> None:
        self.name, self.command = name, command

    @abstractmethod
    def run(self, job: Job) -> list[Reply]: ...

    def drafts(self) -> tuple[float, float]:
        """How many drafted tokens were accepted so far, and how many were proposed."""
        return 0, 0

    @abstractmethod
    def _program(self, env: dict[str, str]) -> Program: ...

    @contextmanager
    def running(self) -> Iterator[float]:
        """Start the system and give the seconds until it was ready. It is stopped on leaving."""
        self._child = self._program({k: v for k, v in os.environ.items() if k not in self.unset})
        started_s = time.perf_counter()
        with self._child:
            yield time.perf_counter() - started_s

    def freeze(self) -> None:
        signal_group(self._child.process, signal.SIGSTOP)

    def thaw(self) -> None:
        signal_group(self._child.process, signal.SIGCONT)

    def processes(self) -> list[psutil.Process]:
        root = psutil.Process(self._child.process.pid)
        return [root, *root.children(recursive=True)]


class Server(System[LocalServer]):
    def __init__(self, name: str, command: list[str], *, mixed: bool) -> None:
        super().__init__(name, command)
        self.mixed = mixed

    def run(self, job: Job) -> list[Reply]:
        try:
            return asyncio.run(stream(self._child.url, job, self.mixed))
        except aiohttp.ClientError:
            raise self._child.failure(f"the system {self.name!r} stopped") from None

    def drafts(self) -> tuple[float, float]:
        page = httpx.get(f"{self._child.url}/metrics", timeout=None, trust_env=False).text
        name = "vllm:spec_decode_num_{}_tokens_total".format
        return metric(page, name("accepted")), metric(page, name("draft"))

    def _program(self, env: dict[str, str]) -> LocalServer:
        return LocalServer(self.command, env=env)


def metric(page: str, name: str, **labels: str) -> float:
    """The sum of a server's series of this name and with these labels."""
    samples = (s for family in text_string_to_metric_families(page) for s in family.samples)
    return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())


class _Peer(Child):
    """It prints a line once it is ready, and then one for each line that it reads."""

    def start(self) -> None:
        super().start()
        self.answer()

    def answer(self) -> str:
        assert self.process.stdout is not None
        if line := self.process.stdout.readline():
            return line
        raise self.failure("the Transformers loop stopped")


class Loop(System[_Peer]):
    """The program in `peer`. It pays for no HTTP and turns no tokens into text."""

    unset = tuple(CPU_RUNTIME)  # They suit our kernels. It gets torch's own defaults.
    may_stop_early = True

    def run(self, job: Job) -> list[Reply]:
        print(json.dumps(asdict(job)), file=self._child.process.stdin, flush=True)
        return [Reply(**reply) for reply in json.loads(self._child.answer())]

    def _program(self, env: dict[str, str]) -> _Peer:
        pipe = subprocess.PIPE
        return _Peer(self.command, env=env, stdin=pipe, stdout=pipe, text=True)
