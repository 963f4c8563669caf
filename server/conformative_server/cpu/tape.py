"""What CUDA graphs do for a GPU: record a step's kernel calls once, and replay them.

For a small model the Python between the kernels would take a third of each step. Kernels take
addresses, so a tape stays valid as long as the memory behind it does.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

MAX_TOKENS = 256  # Larger steps hide the Python by themselves.

Call = tuple[Callable[..., None], tuple[Any, ...]]
_recording: list[Call] | None = None


def launch(kernel: Callable[..., None], *args: Any) -> None:
    kernel(*args)
    record(kernel, *args)


def record(kernel: Callable[..., None], *args: Any) -> None:
    if _recording is not None:
        _recording.append((kernel, args))


class Player:
    """Replays `forward(*tensors)`, with a tape for each number of tokens.

    If `forward` turns out to compute anything in torch, it is simply called from then on.
    """

    def __init__(self, forward: Callable[..., Tensor]) -> None:
        self.forward, self.memory = forward, _Memory()
        self.tapes: dict[int, tuple[list[Tensor], list[Call], Tensor]] = {}

    def __call__(self, *inputs: Tensor) -> Tensor:
        """The result is overwritten by the next call."""
        num_tokens = len(inputs[0])
        if self.memory.saw_torch_compute or num_tokens > MAX_TOKENS:
            return self.forward(*inputs)
        if num_tokens not in self.tapes:
            return self._record([tensor.clone() for tensor in inputs])
        fixed, calls, output = self.tapes[num_tokens]
        for place, tensor in zip(fixed, inputs, strict=True):
            place.copy_(tensor)
        for kernel, args in calls:
            kernel(*args)
        return output

    def _record(self, inputs: list[Tensor]) -> Tensor:
        global _recording
        calls: list[Call] = []
        _recording = calls
        try:
            with self.memory:
                output = self.forward(*inputs)
        finally:
            _recording = None
        self.tapes[len(inputs[0])] = inputs, calls, output
        return output


class _Memory(TorchDispatchMode):
    """Serves a recording's empty tensors from blocks that are reused but never released."""

    def __init__(self) -> None:
        super().__init__()
        self.free: defaultdict[int, list[np.ndarray]] = defaultdict(list)
        self.saw_torch_compute = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if "empty" in func.__name__ and result.is_contiguous():
            return self._take(result.nbytes).view(result.dtype).view(result.shape)
        # `reshape` and `contiguous` count as views even when they copy.
        first = result[0] if isinstance(result, list | tuple) else result
        if not (func.is_view and _storage(first) == _storage(args[0])):
            self.saw_torch_compute = True
        return result

    def _take(self, num_bytes: int) -> Tensor:
        free = self.free[size := 1 << num_bytes.bit_length()]
        block = free.pop() if free else torch.empty(size, dtype=torch.uint8).numpy()
        piece = block[:num_bytes]
        weakref.finalize(piece, free.append, block)
        return torch.from_numpy(piece)


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
