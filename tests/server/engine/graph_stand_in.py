"""CUDA graphs for the CPU platform, under vLLM's own graph manager.

As on a GPU, a replay runs no Python of the model's: it repeats each operation on the memory that
the capture saw. The towers' piecewise graphs leave their outputs in one pool.
"""

from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from vllm.config import CUDAGraphMode
from vllm.forward_context import get_forward_context
from vllm.v1.worker.gpu import cudagraph_utils

from conformative_server.cpu import tape
from conformative_server.cpu.attention import PagedAttention


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        run = partial(operation, *args, **kwargs or {})
        result = run()
        self.calls.append((_nothing if "empty" in operation.__name__ else _redo, (run, result)))
        return result

    @contextmanager
    def capturing(self):
        with patch.object(tape, "_recording", self.calls), self:
            yield

    def replay(self):
        for call, args in self.calls:
            call(*args)


def _redo(run, captured):
    for place, fresh in zip(tree_leaves(captured), tree_leaves(run()), strict=True):
        if isinstance(place, torch.Tensor) and place.data_ptr() != fresh.data_ptr():
            place.copy_(fresh)


def _nothing(*_):
    """Holding the arguments keeps their memory in place."""


@contextmanager
def _full_graph(graph, pool, stream):
    """Attention is captured too, so it reads the buffers of the metadata that the capture saw."""
    steps = {}

    def attend(self, layer, tensors):
        self._attend(replace(steps[layer.layer_name], layouts={}), tensors)

    def forward(self, layer, *args, **kwargs):
        steps.update(get_forward_context().attn_metadata)
        return original(self, layer, *args, **kwargs)

    original = PagedAttention.forward
    with patch.multiple(PagedAttention, forward=forward, _attend_again=attend), graph.capturing():
        yield


def _piecewise(forward, pool):
    graphs = {}

    def run(input_ids, positions, received):
        if get_forward_context().cudagraph_runtime_mode != CUDAGraphMode.PIECEWISE:
            return forward(input_ids, positions, received)
        if len(positions) in graphs:
            graph, output = graphs[len(positions)]
            graph.replay()
            return output
        with (graph := Graph()).capturing():
            output = forward(input_ids, positions, received)
            output = pool[: output.numel()].view_as(output).copy_(output)
        graphs[len(positions)] = graph, output
        return output

    return run


def capture(runner, mode, sizes):
    """Give a running engine graphs for batches of these sizes."""
    model, config = runner.model, runner.compilation_config
    pool = torch.empty(max(sizes) * max(model.widths), dtype=model.dtype)
    for tower in model.instruct, model.base:
        tower.forward = _piecewise(tower.forward, pool)
    config.cudagraph_mode = CUDAGraphMode[mode]
    config.prefill_cudagraph_capture_token_sizes = sizes
    config.decode_cudagraph_capture_request_sizes = sizes
    config.max_cudagraph_capture_size = config.max_decode_cudagraph_capture_tokens = max(sizes)
    with (
        patch.multiple(torch.cuda, CUDAGraph=Graph, graph=_full_graph),
        patch.multiple(
            cudagraph_utils,
            current_platform=SimpleNamespace(get_global_graph_pool=lambda: (0, 1)),
            current_stream=lambda: None,
            graph_capture=lambda *_: nullcontext(SimpleNamespace(stream=None)),
            has_compiled_submodule=lambda model: True,
        ),
    ):
        runner.cudagraph_manager = cudagraph_utils.ModelCudaGraphManager(
            runner.vllm_config, runner.device, config.cudagraph_mode, {1: runner.max_num_reqs}
        )
        runner.capture_model(profile_only=True)  # The CPU worker has no workspace to lock.
