"""What the machine's arithmetic and memory would allow a pair, with no other cost."""

import platform
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from conformative_server.commands.bench.workload import Job, shared_length
from conformative_server.pair.shape import VALUE_BYTES, Shape
from conformative_server.pair.sizing import GIB


@dataclass(frozen=True)
class Roofline:
    hardware: str
    flops_per_s: float
    bytes_per_s: float
    value_bytes: int

    @classmethod
    def measure(cls, device: str, dtype: str) -> Self:
        """Time a large matrix product, and reading more memory than any cache holds."""
        size = 1024 if device == "cpu" else 8192
        matrix = torch.randn(size, size, dtype=getattr(torch, dtype), device=device)
        # A CPU that only emulates 16 bits is faster in 32, and the server then computes so.
        matrices = [matrix, matrix.float()] if device == "cpu" else [matrix]
        product_s = min(_best_time_s(partial(_square, each)) for each in matrices)
        memory = torch.ones(GIB // 4, dtype=torch.float32, device=device).view(-1, 4096)
        # Either may be held back by its code, and not by the memory.
        read_s = min(_best_time_s(memory.sum), _best_time_s(lambda: (memory @ memory[0])[0]))
        return cls(
            hardware=_processor() if device == "cpu" else f"one {torch.cuda.get_device_name()}",
            flops_per_s=2 * size**3 / product_s,
            bytes_per_s=GIB / read_s,
            value_bytes=matrix.element_size(),
        )

    def tokens_per_s(self, models: Sequence[Shape], job: Job) -> float:
        """Every step takes as long as its matrix products or its reads, whichever is longer."""
        num_reqs, shared = len(job.prompts), shared_length(job.prompts)
        weights = sum(model.active_weights for model in models)
        layer_weights = weights - sum(model.embedding_weights for model in models)
        token_values = sum(model.token_bytes() for model in models) / VALUE_BYTES

        total_s, cached = 0.0, 0
        unread = shared + num_reqs * (len(job.prompts[0]) - shared)
        for follow_up in [*job.follow_ups, []]:
            for _ in range(job.new_tokens):
                flops = 2 * (num_reqs * weights + (unread - num_reqs) * layer_weights)
                read_bytes = (weights + cached * token_values) * self.value_bytes
                total_s += max(flops / self.flops_per_s, read_bytes / self.bytes_per_s)
                cached, unread = cached + unread, num_reqs
            unread += num_reqs * len(follow_up)
        return num_reqs * job.new_tokens * (1 + len(job.follow_ups)) / total_s


def _square(matrix: Tensor) -> Tensor:
    return (matrix @ matrix.T)[0, 0]


def _best_time_s(work: Callable[[], Tensor], for_s: float = 0.7) -> float:
    times_s: list[float] = []
    while len(times_s) < 3 or sum(times_s) < for_s:
        started_s = time.perf_counter()
        work().item()  # waits for the device
        times_s.append(time.perf_counter() - started_s)
    return min(times_s)


def _processor() -> str:
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{name[1] if name else platform.machine()}, threads: {torch.get_num_threads()}"
