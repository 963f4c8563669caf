"""What a model holds in memory, measured on a copy that has shapes but no values."""

from dataclasses import dataclass
from math import ceil
from typing import Any, NamedTuple, Self

from conformative import UserError

VALUE_BYTES = 2  # of a weight, key or value in bfloat16


class Place(NamedTuple):
    """One GPU in a layout of `data` replicas of `pipeline` stages of `tensor` GPUs."""

    tensor: int = 1
    pipeline: int = 1
    stage: int = 0
    data: int = 1


WHOLE = Place()


@dataclass(frozen=True)
class LayerCache:
    """What one layer remembers of a request."""

    num_kv_heads: int
    head_values: int  # in one head's key and value, for each token
    window: int | None  # A sliding window needs only this many of the latest tokens.
    state_bytes: int  # A recurrent layer's state does not grow with the request.

    @classmethod
    def of(cls, layer: Any, config: Any) -> Self:
        """From a layer of Transformers' cache. One that borrows another's keys holds nothing."""

        def states(kind: str) -> list[Any]:
            return [state for state in getattr(layer, kind, {}).values() if state is not None]

        # vLLM stores all but the newest input of a convolution, and 16 bits unless a model asks.
        stored = getattr(config, "mamba_ssm_dtype", getattr(config, "mamba_ssm_cache_dtype", None))
        width = 4 if stored == "float32" else VALUE_BYTES
        state_bytes = sum(state[..., 1:].numel() for state in states("conv_states")) * VALUE_BYTES
        state_bytes += sum(state.numel() for state in states("recurrent_states")) * width
        if (keys := getattr(layer, "keys", None)) is None:
            return cls(0, 0, None, state_bytes)
        head_values = keys.shape[-1] + layer.values.shape[-1]
        return cls(keys.shape[1], head_values, getattr(layer, "sliding_window", None), state_bytes)

    def token_bytes(self, tensor: int) -> int:
        """vLLM copies KV heads where GPUs outnumber them."""
        return ceil(self.num_kv_heads / tensor) * self.head_values * VALUE_BYTES


@dataclass(frozen=True)
class Shape:
    name: str
    caches: tuple[LayerCache, ...]  # one for each layer
    layer_weights: int  # in all the layers, less their experts
    expert_weights: int
    layer_bits: int  # for each of both kinds
    num_experts: int  # in a layer; 0 in a dense model
    experts_per_token: int
    embedding_weights: int
    table_weights: int  # in other embeddings, such as one for each layer
    tied: bool  # the output layer shares the embedding's weights
    vocab_size: int
    split_sizes: tuple[int, ...]  # the head counts and widths that tensor parallelism divides
    max_context: int

    @classmethod
    def read(cls, name: str, revision: str | None = None, quantization: str | None = None) -> Self:
        """Of a multimodal model, only the language model counts. Raises `UserError`."""
        from transformers import AutoConfig

        try:
            config = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
            stored = getattr(config, "quantization_config", None) or {}
            method = quantization or stored.get("quant_method", "")
            bits = stored.get("bits") or (8 if "8" in method else 16)
            return cls._measure(name, config.get_text_config(decoder=True), bits)
        except Exception as error:  # A bad configuration raises errors of many libraries.
            cause = " ".join(str(error).split())[:300]
            raise UserError(
                f"Cannot read {name}: {cause}\nCheck its name or folder. If it is gated, accept "
                "its licence on huggingface.co and set HF_TOKEN."
            ) from None

    @classmethod
    def _measure(cls, name: str, config: Any, bits: int) -> Self:
        from torch import nn

        model, cache = _run_one_token(config)
        embedding = model.get_input_embeddings().weight
        tied = model.get_output_embeddings().weight is embedding
        tables = sum(m.weight.numel() for m in model.modules() if isinstance(m, nn.Embedding))
        groups = [module for path, module in model.named_modules() if path.endswith(".experts")]
        experts = sum(weight.numel() for group in groups for weight in group.parameters())
        chosen = getattr(config, "num_experts_per_tok", getattr(config, "top_k_experts", None))
        widths = getattr(config, "intermediate_size", config.hidden_size)  # or one for each layer
        states = [s for layer in cache for s in getattr(layer, "recurrent_states", {}).values()]
        return cls(
            name=name,
            caches=tuple(LayerCache.of(layer, config) for layer in cache),
            layer_weights=model.num_parameters()
            - tables
            - experts
            - embedding.numel() * (not tied),
            expert_weights=experts,
            layer_bits=bits,
            num_experts=max((group.num_experts for group in groups), default=0),
            experts_per_token=chosen or 0,
            embedding_weights=embedding.numel(),
            table_weights=tables - embedding.numel(),
            tied=tied,
            vocab_size=config.vocab_size,
            split_sizes=(
                config.num_attention_heads,
                *(widths if isinstance(widths, list) else [widths]),
                *{state.shape[1] for state in states if state is not None},
            ),
            max_context=config.max_position_embeddings,
        )

    @property
    def num_weights(self) -> int:
        embeddings = self.embedding_weights * (1 if self.tied else 2) + self.table_weights
        return self.layer_weights + self.expert_weights + embeddings

    @property
    def active_weights(self) -> int:
        """The weights that each new token is multiplied by."""
        experts = self.expert_weights * self.experts_per_token // (self.num_experts or 1)
        return self.layer_weights + experts + self.embedding_weights

    def splits(self, at: Place) -> bool:
        """Whether vLLM can spread the model over the layout."""
        kv_heads = {cache.num_kv_heads for cache in self.caches}
        return (
            all(size % at.tensor == 0 for size in self.split_sizes)
            and all(count % at.tensor == 0 or at.tensor % count == 0 for count in kv_heads)
            and at.pipeline <= len(self.caches)
            and not 0 < self.num_experts < at.data * at.tensor
        )

    def weight_bytes(self, at: Place = WHOLE) -> int:
        """Experts are dealt out over the replicas too. All else is copied to each."""
        ends = (at.stage == 0) + (at.stage == at.pipeline - 1)
        embeddings = self.embedding_weights * (min(ends, 1) if self.tied else ends)
        embeddings += self.table_weights * (at.stage == 0)
        share = ceil(self.num_experts / (at.data * at.tensor)) / (self.num_experts or 1)
        layers = self.layer_weights / at.tensor + self.expert_weights * share
        layers *= len(self._stage(at)) / len(self.caches)
        return round(layers * self.layer_bits / 8 + embeddings * VALUE_BYTES / at.tensor)

    def token_bytes(self, at: Place = WHOLE) -> int:
        """One token's keys and values."""
        return sum(cache.token_bytes(at.tensor) for cache in self._stage(at))

    def request_bytes(self, context: int, at: Place = WHOLE, in_flight: int = 0) -> int:
        """One request's cache, while `in_flight` tokens of its prompt are being computed."""
        # vLLM keeps the current state and an earlier one, and a third while it reads a prompt.
        num_states = 3 if in_flight else 2
        return sum(
            cache.token_bytes(at.tensor) * min(context, (cache.window or context) + in_flight)
            + num_states * cache.state_bytes // at.tensor
            for cache in self._stage(at)
        )

    def _stage(self, at: Place) -> tuple[LayerCache, ...]:
        """vLLM gives the layers left over to the stages just before the last."""
        each, left_over = divmod(len(self.caches), at.pipeline)
        sizes = [each + (0 < at.pipeline - 1 - stage <= left_over) for stage in range(at.stage + 1)]
        return self.caches[sum(sizes[:-1]) : sum(sizes)]


def _run_one_token(config: Any) -> tuple[Any, list[Any]]:
    """The model, and its cache's layers. The choices below avoid code that reads a value."""
    import torch
    from transformers import AutoModelForCausalLM, Cache, logging

    if (getattr(config, "rope_parameters", None) or {}).get("rope_type") == "dynamic":
        config.rope_parameters["rope_type"] = "default"
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # It would advise on kernels that a real run should install.
    try:
        with torch.device("meta"), torch.no_grad():
            model = AutoModelForCausalLM.from_config(
                config,
                trust_remote_code=False,
                attn_implementation="eager",
                experts_implementation="batched_mm",
            )
            output = model(torch.zeros(1, 1, dtype=torch.long), use_cache=True)
    finally:
        logging.set_verbosity(verbosity)
    return model, next(v for v in output.values() if isinstance(v, Cache)).layers
