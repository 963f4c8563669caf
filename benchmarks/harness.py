"""A real server in a child process, for the benchmarks and the tests."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

SERVE = (sys.executable, "-m", "conformative", "serve")
START_TIMEOUT_S = 600


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Server:
    """Serves on loopback inside a `with` block. `start` again is a restart on the same port."""

    def __init__(
        self,
        *flags: str,
        key: str | None = None,
        command: tuple[str, ...] = SERVE,
        env: dict[str, str] | None = None,
    ) -> None:
        port = free_port()
        self.url, self.key = f"http://127.0.0.1:{port}", key
        self.command = [*command, *flags, "--port", str(port)]
        self.env = {k: v for k, v in os.environ.items() if k != "VLLM_API_KEY"} | (env or {})
        self.env |= {"VLLM_API_KEY": key} if key else {}
        self.headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(base_url=self.url, headers=self.headers, timeout=300)
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "server.log")

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(20)
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.http.close()
        self._folder.cleanup()

    def start(self) -> None:
        with self._log.open("a") as log:
            self.process = subprocess.Popen(
                self.command, stdout=log, stderr=log, env=self.env, start_new_session=True
            )
        deadline = time.monotonic() + START_TIMEOUT_S
        while not self.is_healthy():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"The server did not start:\n{self.log[-5000:]}")
            time.sleep(0.25)

    @property
    def log(self) -> str:
        return self._log.read_text()

    def is_healthy(self) -> bool:
        try:
            return self.http.get("/health", timeout=10).is_success
        except httpx.TransportError:
            return False

    def processes(self) -> list[psutil.Process]:
        parent = psutil.Process(self.process.pid)
        return [parent, *parent.children(recursive=True)]

    def engine(self) -> psutil.Process:
        return next(p for p in self.processes() if "EngineCore" in " ".join(p.cmdline()))

    def memory_mb(self) -> float:
        """Proportional set size, so that pages which the processes share count once."""
        return sum(p.memory_full_info().pss for p in self.processes()) / 2**20

    def metric(self, name: str, **labels: Any) -> float:
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (s for family in families for s in family.samples if s.name == name)
        return sum(s.value for s in samples if labels.items() <= s.labels.items())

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
