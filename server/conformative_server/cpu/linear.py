"""Linear layers on oneDNN, with their weights laid out for it once."""

import torch
from torch import Tensor, nn

_linear = torch.ops.mkldnn._linear_pointwise.default
TYPICAL_BATCH = 32


def prepack(layer: nn.Module, remove_weight: bool) -> None:
    """Set `layer.cpu_linear`, which vLLM calls for each product."""
    weight = layer.weight.detach()  # type: ignore[operator]
    if weight.dtype == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        wide = torch.ops.mkldnn._reorder_linear_weight(weight.float(), TYPICAL_BATCH)

        def product(x: Tensor, _: Tensor, bias: Tensor | None) -> Tensor:
            bias = None if bias is None else bias.float()
            return _linear(x.float(), wide, bias, "none", [], "").to(x.dtype)
    else:
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, TYPICAL_BATCH)

        def product(x: Tensor, _: Tensor, bias: Tensor | None) -> Tensor:
            return _linear(x, packed, bias, "none", [], "")

    layer.cpu_linear = product  # type: ignore[assignment]
    if remove_weight:
        layer.weight = nn.Parameter(weight.new_empty(0), requires_grad=False)


REPLACEMENTS = {"vllm.model_executor.layers.utils.dispatch_cpu_unquantized_gemm": prepack}
