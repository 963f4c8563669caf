"""A real server in a child process, for the benchmarks and the tests."""

import os
import re
import time
from contextlib import suppress
from typing import Any

import httpx
import psutil

from conformative.processes import SERVE, LocalServer, free_port
from conformative_server.commands.bench.systems import metric

__all__ = ["SERVE", "Server", "free_port", "survivors"]


class Server(LocalServer):
    """With a client of its own, and a view of its processes and metrics."""

    start_timeout_s = 600

    def __init__(
        self,
        *flags: str,
        key: str | None = None,
        command: tuple[str, ...] = SERVE,
        env: dict[str, str] | None = None,
    ) -> None:
        self.env = {k: v for k, v in os.environ.items() if k != "VLLM_API_KEY"} | (env or {})
        self.env |= {"VLLM_API_KEY": key} if key else {}
        super().__init__([*command, *flags], env=self.env)
        self.key, self.headers = key, {"Authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(base_url=self.url, headers=self.headers, timeout=300)
        self._cleanup.callback(self.http.close)

    def processes(self) -> list[psutil.Process]:
        parent = psutil.Process(self.process.pid)
        return [parent, *parent.children(recursive=True)]

    def engine(self) -> psutil.Process:
        """By the log, since vLLM cannot always give the process its title."""
        pid = int(re.findall(r"\(EngineCore\S* pid=(\d+)\)", self.log)[-1])
        return next(process for process in self.processes() if process.pid == pid)

    def memory_mb(self) -> float:
        """Proportional set size, so that pages which the processes share count once."""
        return sum(p.memory_full_info().pss for p in self.processes()) / 2**20

    def metric(self, name: str, **labels: Any) -> float:
        return metric(self.http.get("/metrics").text, name, **labels)

    def becomes_idle(self, timeout_s: float = 30) -> bool:
        deadline = time.monotonic() + timeout_s
        while self.metric("vllm:num_requests_running") + self.metric("vllm:num_requests_waiting"):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.1)
        return True


def survivors(processes: list[psutil.Process], timeout_s: float = 30) -> list[psutil.Process]:
    """Those that still run after the timeout. A zombie only waits for its parent."""

    def runs(process: psutil.Process) -> bool:
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        return False

    deadline = time.monotonic() + timeout_s
    while (processes := list(filter(runs, processes))) and time.monotonic() < deadline:
        time.sleep(0.1)
    return processes
