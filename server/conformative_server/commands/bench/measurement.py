"""Takes turns between the systems, and keeps what each run showed."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from statistics import median

import numpy as np
import psutil
import torch

from conformative import UserError
from conformative_server.commands.bench.systems import System
from conformative_server.commands.bench.workload import PACE_STEPS, Job

_MEMORY_INTERVAL_S = 0.25


@dataclass(frozen=True)
class Run:
    cell: str
    system: str
    num_tokens: int
    elapsed_s: float
    first_token_s: float  # the median over replies
    gap_p50_s: float
    gap_p99_s: float
    peak_bytes: int
    projected: bool = False  # Steps slow down as the context grows, so its speed is an upper bound.
    accepted: float | None = None  # the share of drafted tokens

    @property
    def tokens_per_s(self) -> float:
        return self.num_tokens / self.elapsed_s


@dataclass(frozen=True)
class Start:
    ready_s: float
    warm_up_s: float  # shows any compilation that was put off until the first request


@dataclass
class Contest:
    systems: list[System]
    jobs: dict[str, Job]  # by cell
    warm_ups: list[Job]
    repeats: int
    enough_s: float  # a system repeats a cell only until it has spent this long on it
    on_gpu: bool
    starts: dict[str, Start] = field(default_factory=dict)
    runs: list[Run] = field(default_factory=list)

    def hold(self, notify: Callable[[str], None]) -> None:
        """Fill `starts` and `runs`. Each round gives every system a turn, in alternating order."""
        with ExitStack() as stack:
            # vLLM takes all of a GPU's memory, so there a system is started for each turn.
            for system in [] if self.on_gpu else self.systems:
                stack.enter_context(self._started(system, notify))
                system.freeze()
            for turn in range(self.repeats):
                for system in self.systems if turn % 2 else reversed(self.systems):
                    if not (cells := [cell for cell in self.jobs if self._is_due(system, cell)]):
                        continue
                    with self._started(system, notify) if self.on_gpu else _thawed(system):
                        for cell in cells:
                            self.runs.append(run := self._time(system, cell))
                            notify(f"{cell} {system.name}: {run.tokens_per_s:.1f} tokens/s")

    def runs_of(self, cell: str, system: str) -> list[Run]:
        return [run for run in self.runs if (run.cell, run.system) == (cell, system)]

    def _is_due(self, system: System, cell: str) -> bool:
        return sum(run.elapsed_s for run in self.runs_of(cell, system.name)) < self.enough_s

    @contextmanager
    def _started(self, system: System, notify: Callable[[str], None]) -> Iterator[None]:
        notify(f"starting {system.name}")
        with system.running() as ready_s:
            started_s = time.perf_counter()
            for job in self.warm_ups:
                system.run(job)
            self.starts.setdefault(system.name, Start(ready_s, time.perf_counter() - started_s))
            yield

    def _time(self, system: System, cell: str) -> Run:
        job, done = self.jobs[cell], threading.Event()
        gauge = _gpu_bytes if self.on_gpu else _resident_bytes(system.processes())
        earlier = system.drafts()
        with ThreadPoolExecutor(1) as pool:
            peak_bytes = pool.submit(_peak, gauge, done)
            started_s = time.perf_counter()
            try:
                replies = system.run(job)
                elapsed_s = time.perf_counter() - started_s
            finally:
                done.set()
        accepted, proposed = np.subtract(system.drafts(), earlier).tolist()
        num_tokens = sum(len(reply.token_ids) for reply in replies)
        due = len(job.prompts) * (1 + len(job.follow_ups)) * job.new_tokens
        gaps_s = np.concatenate([np.diff(reply.arrivals_s) for reply in replies])
        if projected := num_tokens < due and system.may_stop_early:
            elapsed_s += (due - num_tokens) / len(job.prompts) * median(gaps_s[-PACE_STEPS:])
        elif num_tokens != due:
            raise UserError(f"In {cell}, {system.name} made {num_tokens} tokens instead of {due}.")
        return Run(
            cell=cell,
            system=system.name,
            num_tokens=due,
            elapsed_s=elapsed_s,
            first_token_s=median(reply.arrivals_s[0] for reply in replies),
            gap_p50_s=float(np.percentile(gaps_s, 50)),
            gap_p99_s=float(np.percentile(gaps_s, 99)),
            peak_bytes=peak_bytes.result(),
            projected=projected,
            accepted=accepted / proposed if proposed else None,
        )


def _gpu_bytes() -> int:
    return sum(map(torch.cuda.device_memory_used, range(torch.cuda.device_count())))


def _resident_bytes(processes: list[psutil.Process]) -> Callable[[], int]:
    """A gauge that counts a shared page once. Finding those is slow, so it is done beforehand."""
    overlap = sum(usage.rss - usage.pss for usage in (p.memory_full_info() for p in processes))
    return lambda: sum(process.memory_info().rss for process in processes) - overlap


def _peak(gauge: Callable[[], int], done: threading.Event) -> int:
    peak = gauge()
    while not done.wait(_MEMORY_INTERVAL_S):
        peak = max(peak, gauge())
    return peak


@contextmanager
def _thawed(system: System) -> Iterator[None]:
    system.thaw()
    yield
    system.freeze()
