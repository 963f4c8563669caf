"""Linear layers, with their weights laid out once for the fastest product that the CPU has."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from conformative import UserError
from conformative_server.cpu import panels, tile

Product = Callable[[Tensor, Tensor, Tensor | None], Tensor]  # input, unused, bias

TYPICAL_BATCH = 32


def prepack(layer: Any, remove_weight: bool) -> None:
    """Set `layer.cpu_linear`, which vLLM calls for each product."""
    if layer.weight.ndim != 2 or layer.weight.is_meta:  # a convolution's, or not loaded
        return
    layer.cpu_linear = pack(layer.weight.detach(), getattr(layer, "pack_as_int8", False))
    if remove_weight:
        layer.weight = nn.Parameter(layer.weight.new_empty(0), requires_grad=False)


def leave_unpacked(layer: Any, remove_weight: bool) -> None:
    if hasattr(layer, "pack_as_int8"):
        raise UserError("int8 on the CPU does not work with compilation.")
    layer.cpu_linear = nn.functional.linear


def pack(weight: Tensor, int8: bool = False) -> Product:
    whole_words = weight.shape[1] % 4 == 0
    if int8 and not (tile.HAS_INT8 and whole_words):
        raise UserError("int8 needs a CPU with AVX-512 VNNI, and layer sizes that divide by 4.")
    suits = weight.dtype == torch.bfloat16 and not tile.HAS_AMX
    return panels.Panels(weight, int8) if int8 or (suits and whole_words) else _onednn(weight)


def _onednn(weight: Tensor) -> Product:
    dtype = weight.dtype if torch.ops.mkldnn._is_mkldnn_bf16_supported() else torch.float32
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.to(dtype), TYPICAL_BATCH)
    linear = torch.ops.mkldnn._linear_pointwise.default

    def product(x: Tensor, _: Tensor, bias: Tensor | None) -> Tensor:
        bias = None if bias is None else bias.to(dtype)
        return linear(x.to(dtype), packed, bias, "none", [], "").to(x.dtype)

    return product
