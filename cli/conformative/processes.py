"""Programs that we start, wait for and stop: a study's server, and the systems that are timed."""

import math
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import httpx

from conformative import UserError

SERVE = (sys.executable, "-m", "conformative", "serve")
# A pair ignores a checkpoint's own top-k and penalties, so its peer must too.
SERVE_PLAIN = (sys.executable, "-mvllm.entrypoints.cli.main", "serve", "--generation-config=vllm")
_POLL_S, _PROBE_S, _STOP_S = 0.2, 10, 30
_LOG_LINES = 30


class Child:
    """Runs inside a `with` block, in a process group of its own so that nothing outlives it.

    Its output goes to `log`, or else to a temporary file. `options` are those of `Popen`.
    """

    def __init__(self, command: Sequence[str], log: Path | None = None, **options: Any) -> None:
        self.command, self._kept_log, self._options = command, log, options
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        self._log = self._kept_log or Path(self._cleanup.enter_context(TemporaryDirectory()), "log")
        self._log.write_bytes(b"")
        try:
            self.start()
        except BaseException:
            self._cleanup.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def start(self) -> None:
        """Call it again to restart a program that has ended."""
        with self._log.open("ab") as log:
            options: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            options |= self._options
            self.process = subprocess.Popen(self.command, start_new_session=True, **options)
        self._cleanup.callback(_stop, self.process)

    @property
    def log(self) -> str:
        return self._log.read_text(encoding="utf-8", errors="replace")

    def failure(self, problem: str) -> UserError:
        lines = self.log.strip().split("\n")
        if self._kept_log:
            return UserError(f"{problem}: {lines[-1]}\nThe rest is in {self._kept_log}.")
        return UserError("\n".join([f"{problem}. Its last output:", *lines[-_LOG_LINES:]]))


class LocalServer(Child):
    """`conformative serve` or `vllm serve` on a free port of loopback, ready once it is entered."""

    start_timeout_s = math.inf  # A first start downloads the weights.

    def __init__(self, command: Sequence[str], log: Path | None = None, **options: Any) -> None:
        host, port = "127.0.0.1", free_port()
        super().__init__([*command, "--host", host, "--port", str(port)], log, **options)
        self.url = f"http://{host}:{port}"
        self._probe = self._cleanup.enter_context(httpx.Client(timeout=_PROBE_S, trust_env=False))

    def start(self) -> None:
        super().start()
        deadline = time.monotonic() + self.start_timeout_s
        while not self.is_healthy():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise self.failure("the server did not start")
            time.sleep(_POLL_S)

    def is_healthy(self) -> bool:
        with suppress(httpx.TransportError):
            return self._probe.get(f"{self.url}/health").is_success
        return False


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def signal_group(process: subprocess.Popen[Any], number: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, number)


def unwind_on_signals() -> None:
    """By default these end Python at once, which would leave its children running."""
    for number in signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM):  # Windows has none.
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda number, _: sys.exit(128 + number))


def _stop(process: subprocess.Popen[Any]) -> None:
    with process:
        try:
            signal_group(process, signal.SIGCONT)
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_S)
        finally:
            signal_group(process, signal.SIGKILL)
