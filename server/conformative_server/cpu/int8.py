"""The quantisation method "int8", which `linear.prepack` applies as a model loads."""

from typing import Any, Self

import torch
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from conformative import UserError


@register_quantization_config("int8")
class Int8Config(QuantizationConfig):
    def get_name(self) -> Any:
        return "int8"

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        raise UserError("int8 quantises an ordinary checkpoint. This one is quantised already.")

    def get_quant_method(self, layer: Any, prefix: str) -> UnquantizedLinearMethod | None:
        layer.pack_as_int8 = True
        return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None
