"""Full CUDA graphs that leave out an idle tower. A graph replays no Python, so cannot skip it."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import add
from typing import Any
from unittest.mock import patch

from vllm.config import CUDAGraphMode

from conformative_server.engine.state import PairState


@dataclass
class Choice:
    """Stands in for the graph of one batch size."""

    by_idle_tower: dict[str | None, Any]
    state: PairState

    def replay(self) -> None:
        self.by_idle_tower[self.state.idle_tower].replay()


def capture(
    capture: Callable[..., None], manager: Any, model: Any, state: Any, *args: Any, **kwargs: Any
) -> None:
    def capture_without(tower: str | None) -> None:
        state.idle_tower = tower
        capture(manager, model, state, *args, **kwargs)

    if not isinstance(state, PairState):  # another model in this process, such as a draft
        return capture(manager, model, state, *args, **kwargs)
    capture_without(None)
    choices = {size: Choice({None: graph}, state) for size, graph in manager.graphs.items()}
    full = {CUDAGraphMode.FULL: manager._capture_descs.get(CUDAGraphMode.FULL)}
    costs = manager._capture_mem_samples  # of each graph in bytes, while vLLM is profiling
    for tower in state.towers_that_may_idle if choices else ():
        with patch.multiple(
            manager, graphs={}, _capture_descs=full, _capture_mem_samples=costs and []
        ):
            capture_without(tower)
            for size, graph in manager.graphs.items():
                choices[size].by_idle_tower[tower] = graph
            if costs:
                costs[:] = map(add, costs, manager._capture_mem_samples)
    manager.graphs.update(choices)
