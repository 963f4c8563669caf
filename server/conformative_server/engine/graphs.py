"""Full CUDA graphs that leave out an idle tower. A graph replays no Python, so cannot skip it."""

from dataclasses import dataclass
from functools import cache, wraps
from operator import add
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

from vllm.config import CUDAGraphMode
from vllm.v1.worker.gpu.cudagraph_utils import ModelCudaGraphManager

if TYPE_CHECKING:
    from conformative_server.engine.state import PairState


@dataclass
class Choice:
    """Stands in for the graph of one batch size."""

    by_idle_tower: dict[str | None, Any]
    state: "PairState"

    def replay(self) -> None:
        self.by_idle_tower[self.state.idle_tower].replay()


@cache
def install() -> None:
    """Guarded by test_a_tower_that_no_request_reads_is_left_out."""
    capture = ModelCudaGraphManager.capture

    @wraps(capture)
    def capture_each(self: Any, model: Any, state: Any, *args: Any, **kwargs: Any) -> None:
        def capture_without(tower: str | None) -> None:
            state.idle_tower = tower
            capture(self, model, state, *args, **kwargs)

        if not hasattr(state, "towers_that_may_idle"):  # another model in this process
            return capture(self, model, state, *args, **kwargs)
        capture_without(None)
        choices = {size: Choice({None: graph}, state) for size, graph in self.graphs.items()}
        full = {CUDAGraphMode.FULL: self._capture_descs.get(CUDAGraphMode.FULL)}
        costs = self._capture_mem_samples  # of each graph in bytes, while vLLM is profiling
        for tower in state.towers_that_may_idle if choices else ():
            with patch.multiple(
                self, graphs={}, _capture_descs=full, _capture_mem_samples=costs and []
            ):
                capture_without(tower)
                for size, graph in self.graphs.items():
                    choices[size].by_idle_tower[tower] = graph
                if costs:
                    costs[:] = map(add, costs, self._capture_mem_samples)
        self.graphs.update(choices)

    ModelCudaGraphManager.capture = capture_each
