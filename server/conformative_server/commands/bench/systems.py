"""The systems under test. Each is a group of processes that is frozen while it is not timed."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from typing import Any

import aiohttp
import httpx
import psutil

from conformative import UserError
from conformative_server.commands.bench.streaming import stream
from conformative_server.commands.bench.workload import Job, Reply
from conformative_server.environment import CPU_RUNTIME

_STOP_TIMEOUT_S = 20
_LOG_LINES = 30


class System(ABC):
    unset: tuple[str, ...] = ("VLLM_API_KEY",)  # variables that it must not inherit
    may_stop_early = False

    def __init__(self, name: str, command: list[str]) -> None:
        self.name, self.command = name, command

    @abstractmethod
    def run(self, job: Job) -> list[Reply]: ...

    @abstractmethod
    def _start(self) -> None:
        """Spawn the process."""

    @abstractmethod
    def _wait_until_ready(self) -> None: ...

    @contextmanager
    def running(self) -> Iterator[float]:
        """Start the system and give the seconds until it was ready. It is stopped on leaving."""
        with tempfile.TemporaryFile("a+", errors="replace") as self._log:
            started_s = time.perf_counter()
            self._start()
            with self._process:
                try:
                    self._wait_until_ready()
                    yield time.perf_counter() - started_s
                finally:
                    self.thaw()
                    self._process.terminate()
                    with suppress(subprocess.TimeoutExpired):
                        self._process.wait(_STOP_TIMEOUT_S)
                    self._signal(signal.SIGKILL)

    def freeze(self) -> None:
        self._signal(signal.SIGSTOP)

    def thaw(self) -> None:
        self._signal(signal.SIGCONT)

    def processes(self) -> list[psutil.Process]:
        root = psutil.Process(self._process.pid)
        return [root, *root.children(recursive=True)]

    def _spawn(self, *flags: str, **streams: Any) -> None:
        env = {name: value for name, value in os.environ.items() if name not in self.unset}
        self._process = subprocess.Popen(
            [*self.command, *flags], env=env, stderr=self._log, process_group=0, **streams
        )

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def _failure(self) -> UserError:
        self._log.seek(0)
        ending = "".join(self._log.readlines()[-_LOG_LINES:])
        return UserError(f"The system {self.name!r} stopped. Its last output:\n{ending}")


class Server(System):
    """`conformative serve` or `vllm serve`, on a free port of the loopback interface."""

    def __init__(self, name: str, command: list[str], *, mixed: bool) -> None:
        super().__init__(name, command)
        self.mixed = mixed

    def run(self, job: Job) -> list[Reply]:
        try:
            return asyncio.run(stream(self.url, job, self.mixed))
        except aiohttp.ClientError:
            raise self._failure() from None

    def _start(self) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            host, port = probe.getsockname()
        self.url = f"http://{host}:{port}"
        self._spawn("--host", host, "--port", str(port), stdin=subprocess.DEVNULL, stdout=self._log)

    def _wait_until_ready(self) -> None:
        with httpx.Client(trust_env=False) as client:
            while self._process.poll() is None:
                with suppress(httpx.TransportError):
                    if client.get(f"{self.url}/health").is_success:
                        return
                time.sleep(0.2)
        raise self._failure()


class Loop(System):
    """The program in `peer`. It pays for no HTTP and turns no tokens into text."""

    unset = tuple(CPU_RUNTIME)  # They suit our kernels. It gets torch's own defaults.
    may_stop_early = True

    def run(self, job: Job) -> list[Reply]:
        print(json.dumps(asdict(job)), file=self._process.stdin, flush=True)
        return [Reply(**reply) for reply in json.loads(self._answer())]

    def _start(self) -> None:
        self._spawn(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def _wait_until_ready(self) -> None:
        self._answer()

    def _answer(self) -> str:
        assert self._process.stdout is not None
        if line := self._process.stdout.readline():
            return line
        raise self._failure()
