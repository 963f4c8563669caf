"""Two towers in one vLLM model, so that one scheduler and one paged KV cache serve both."""

from collections.abc import Iterable, Iterator
from copy import copy
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from vllm.compilation.backends import set_model_tag
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group
from vllm.forward_context import get_forward_context
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.utils import get_model_cls, initialize_model
from vllm.model_executor.models.interfaces import SupportsLoRA, SupportsPP
from vllm.model_executor.models.utils import WeightsMapper
from vllm.sequence import IntermediateTensors
from vllm.v1.kv_cache_interface import MambaSpec
from vllm.v1.worker.gpu.model_states import resolve_model_state_cls

from conformative_server import hooks
from conformative_server.engine.lanes import LaneInputs
from conformative_server.engine.state import PairState
from conformative_server.engine.towers import Towers, unsuited


class ConformativeForCausalLM(nn.Module, SupportsLoRA, SupportsPP):
    """Its hidden state is the instruct's and the base's, side by side."""

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        towers = Towers.of(vllm_config.model_config)
        self.config = vllm_config.model_config.hf_config
        self.names = list(towers.models)
        self.widths = [model.get_hidden_size() for model in towers.models.values()]
        self.dtype = vllm_config.model_config.dtype

        self.instruct = _build("instruct", vllm_config, layer_prefix="")
        if towers.pair.has_base:
            self.base = _build("base", vllm_config, layer_prefix="base.")
            self.secondary_weights = [
                DefaultModelLoader.Source(towers.base.model, towers.base.revision, prefix="base:")
            ]

        # An adapter names the modules of the instruct model. vLLM would apply a mapper on the class
        # to the layers that a quantised checkpoint lists, too.
        self.hf_to_vllm_mapper = WeightsMapper(orig_to_new_prefix={"": "instruct."})
        self.packed_modules_mapping = getattr(self.instruct, "packed_modules_mapping", {})
        self.embedding_modules = getattr(self.instruct, "embedding_modules", {})

        self._vllm_config = vllm_config

    def get_model_state_cls(self) -> type:
        return hooks.subclass(resolve_model_state_cls(self._vllm_config, self.instruct), PairState)

    @classmethod
    def get_mamba_specs_from_config(cls, shared: VllmConfig) -> Iterator[MambaSpec]:
        """The recurrent state that a page of the KV cache must hold, for each tower."""
        towers = Towers.of(shared.model_config)
        for name, model in towers.models.items():
            if model.is_hybrid:
                tower, config = get_model_cls(model), towers.vllm_config(name, shared)
                shapes = tower.get_mamba_state_shape_from_config(config)
                dtypes = tower.get_mamba_state_dtype_from_config(config)
                yield MambaSpec(shapes=shapes, dtypes=dtypes, block_size=-1)

    def get_mamba_state_copy_funcs(self, kinds: set[Any]) -> Any:
        return self.instruct.get_mamba_state_copy_funcs(kinds)

    def forward(
        self,
        input_ids: Tensor | None,  # [num_tokens]
        positions: Tensor,  # [num_tokens]
        intermediate_tensors: IntermediateTensors | None = None,
        inputs_embeds: None = None,
        *,
        base_input_ids: Tensor | None = None,  # [num_tokens]
        lanes: dict[str, LaneInputs] | None = None,  # if the towers' prompts may differ in length
        idle_tower: str | None = None,  # no request in this step reads it
    ) -> Tensor | IntermediateTensors:
        inputs = {"instruct": input_ids, "base": None if input_ids is None else base_input_ids}

        def run(name: str) -> Tensor | IntermediateTensors:
            received = intermediate_tensors and _unpack(intermediate_tensors, name)
            tower = getattr(self, name)
            if not lanes:
                return tower(inputs[name], positions, received)
            lane = lanes[name]
            if slot_mappings := get_forward_context().slot_mapping:  # none while vLLM is profiling
                slot_mappings.update(lane.slot_mappings)
            output = tower(inputs[name], lane.positions, received)
            return output[lane.output_rows] if isinstance(output, Tensor) else output

        # Under piecewise CUDA graphs a tower's output lies in a pool that the next tower reuses,
        # so each output is copied out before the next tower runs.
        if not get_pp_group().is_last_rank:
            sent: dict[str, Tensor] = {}
            for name in self.names:
                output = run(name)
                assert isinstance(output, IntermediateTensors)
                sent |= {f"{name}.{key}": tensor.clone() for key, tensor in output.items()}
            return IntermediateTensors(sent)
        hidden_states = positions.new_zeros(len(positions), sum(self.widths), dtype=self.dtype)
        for name, columns in zip(self.names, hidden_states.split(self.widths, -1), strict=True):
            if name != idle_tower:
                columns.copy_(run(name))
        return hidden_states

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        """The instruct's logits. vLLM scores prompts with these."""
        return self.instruct.compute_logits(hidden_states[:, : self.widths[0]].contiguous())

    def compute_base_logits(self, hidden_states: Tensor) -> Tensor:
        return self.base.compute_logits(hidden_states[:, self.widths[0] :].contiguous())

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        return self.instruct.embed_input_ids(input_ids)

    def make_empty_intermediate_tensors(
        self, batch_size: int, dtype: torch.dtype, device: torch.device
    ) -> IntermediateTensors:
        return IntermediateTensors(
            {
                f"{name}.{key}": tensor
                for name in self.names
                for key, tensor in getattr(self, name)
                .make_empty_intermediate_tensors(batch_size, dtype, device)
                .items()
            }
        )

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        """The instruct's checkpoint arrives first, then the base's under its prefix."""
        loaded: set[str] = set()
        for is_base, group in groupby(weights, lambda weight: weight[0].startswith("base:")):
            name = "base" if is_base else "instruct"
            own = ((key.removeprefix("base:"), tensor) for key, tensor in group)
            loaded |= {f"{name}.{key}" for key in getattr(self, name).load_weights(own)}
        return loaded


def _build(name: str, shared: VllmConfig, layer_prefix: str) -> Any:
    """Build a tower as if it were served alone, then add its layers to the shared KV cache.

    Its layers get no prefix, because quantisation methods look them up by their names in the
    checkpoint. Guarded by test_each_layer_is_quantised_as_if_its_model_were_alone.
    """
    config = Towers.of(shared.model_config).vllm_config(name, shared)
    config.compilation_config = copy(shared.compilation_config)
    config.compilation_config.static_forward_context = {}
    with set_model_tag(name):
        tower = initialize_model(config)

    if hasattr(tower, "get_model_state_cls"):
        raise unsuited(config.model_config, "needs a model runner's hooks for itself")

    # Attention, experts and recurrent layers each find themselves, or a layer whose KV cache they
    # read, by a name that they keep under an attribute of their own choosing.
    own = config.compilation_config.static_forward_context
    registry = shared.compilation_config.static_forward_context
    for layer_name, layer in own.items():
        names = {k: v for k, v in vars(layer).items() if isinstance(v, str) and v in own}
        vars(layer).update({k: layer_prefix + v for k, v in names.items()})
        registry[layer_prefix + layer_name] = layer
    config.compilation_config.static_forward_context = registry
    return tower


def _unpack(tensors: IntermediateTensors, tower: str) -> IntermediateTensors:
    prefix = f"{tower}."
    return IntermediateTensors(
        {key.removeprefix(prefix): t for key, t in tensors.items() if key.startswith(prefix)}
    )
