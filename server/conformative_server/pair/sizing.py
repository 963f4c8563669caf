"""How much of each GPU a pair needs, estimated from the models' configurations alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Self

from conformative import UserError

GIB = 1 << 30
VALUE_BYTES = 2  # of a weight, key or value in bfloat16
USABLE_SHARE = 0.92  # of a GPU's memory; the lower of vLLM's two defaults
WORKING_BYTES = 2 * GIB  # for the CUDA context, graphs and activations
CHUNK_SCORES = 1 << 24  # rows times token ids that the sampler works on at once
CHUNK_BYTES = 37 * CHUNK_SCORES  # the scores in float32, and typical sampling's work on them
COUNT_BYTES = 4  # vLLM counts each request's uses of each token id, for the penalties


@dataclass(frozen=True)
class Shape:
    name: str
    num_layers: int
    layer_weights: int  # in each layer
    layer_bits: int  # for each of them
    embedding_weights: int
    tied: bool  # the output layer shares the embedding's weights
    vocab_size: int
    mlp_size: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    max_context: int

    @classmethod
    def read(cls, name: str, revision: str | None = None, quantization: str | None = None) -> Self:
        """Build the model without weights and count. Raises `UserError`."""
        import torch
        from transformers import AutoConfig, AutoModelForCausalLM

        try:
            config = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
            with torch.device("meta"):
                model = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
            stored = getattr(config, "quantization_config", None) or {}
            method = quantization or stored.get("quant_method", "")
            heads, embedding = config.num_attention_heads, model.get_input_embeddings().weight
            tied = model.get_output_embeddings().weight is embedding
            in_layers = model.num_parameters() - embedding.numel() * (1 if tied else 2)
            return cls(
                name=name,
                num_layers=config.num_hidden_layers,
                layer_weights=in_layers // config.num_hidden_layers,
                layer_bits=stored.get("bits") or (8 if "8" in method else 16),
                embedding_weights=embedding.numel(),
                tied=tied,
                vocab_size=config.vocab_size,
                mlp_size=getattr(config, "intermediate_size", config.hidden_size),
                num_heads=heads,
                num_kv_heads=getattr(config, "num_key_value_heads", None) or heads,
                head_size=getattr(config, "head_dim", None) or config.hidden_size // heads,
                max_context=config.max_position_embeddings,
            )
        except Exception as error:  # A bad configuration raises errors of many libraries.
            cause = " ".join(str(error).split())[:300]
            raise UserError(
                f"Cannot read {name}: {cause}\nCheck its name or folder. If it is gated, accept "
                "its licence on huggingface.co and set HF_TOKEN."
            ) from None

    @property
    def active_weights(self) -> int:
        """The weights that each new token is multiplied by."""
        return self.num_layers * self.layer_weights + self.embedding_weights

    def splits(self, tensor: int) -> bool:
        """Whether vLLM can spread each layer over `tensor` GPUs. It copies KV heads if need be."""
        kv_fit = self.num_kv_heads % tensor == 0 or tensor % self.num_kv_heads == 0
        return kv_fit and self.num_heads % tensor == 0 and self.mlp_size % tensor == 0

    def weight_bytes(self, tensor: int = 1, pipeline: int = 1, stage: int = 0) -> int:
        """On each GPU of a pipeline stage."""
        ends = (stage == 0) + (stage == pipeline - 1)
        embeddings = self.embedding_weights * (min(ends, 1) if self.tied else ends)
        layers = self._stage_layers(pipeline, stage) * self.layer_weights
        return (layers * self.layer_bits // 8 + embeddings * VALUE_BYTES) // tensor

    def token_bytes(self, tensor: int = 1, pipeline: int = 1, stage: int = 0) -> int:
        """One token's keys and values, on each GPU of a pipeline stage."""
        heads = max(1, self.num_kv_heads // tensor)
        return self._stage_layers(pipeline, stage) * 2 * heads * self.head_size * VALUE_BYTES

    def _stage_layers(self, pipeline: int, stage: int) -> int:
        """vLLM gives the layers left over to the stages just before the last."""
        each, left_over = divmod(self.num_layers, pipeline)
        return each + (pipeline - 1 - left_over <= stage < pipeline - 1)


@dataclass(frozen=True)
class Layout:
    data: int
    tensor: int
    pipeline: int

    @property
    def flags(self) -> list[str]:
        return [f"--{kind}-parallel-size {size}" for kind, size in vars(self).items() if size > 1]

    def weight_bytes(self, models: Sequence[Shape]) -> int:
        """On the fullest GPU."""
        return max(weights for weights, _ in self._stages(models))

    def cache_tokens(self, models: Sequence[Shape], gpu_bytes: float) -> int:
        """The size of each replica's KV cache: 0 if the weights leave no room."""
        room = USABLE_SHARE * gpu_bytes - WORKING_BYTES - sampler_bytes(models, gpu_bytes)
        return max(0, int(min((room - weights) / token for weights, token in self._stages(models))))

    def requests(self, models: Sequence[Shape], gpu_bytes: float, context: int) -> int:
        """How many requests of `context` tokens fit at once, over all replicas."""
        return self.data * (self.cache_tokens(models, gpu_bytes) // context)

    def _stages(self, models: Sequence[Shape]) -> list[tuple[int, int]]:
        places = [(self.tensor, self.pipeline, stage) for stage in range(self.pipeline)]
        return [
            (sum(m.weight_bytes(*at) for m in models), sum(m.token_bytes(*at) for m in models))
            for at in places
        ]


def sampler_bytes(models: Sequence[Shape], gpu_bytes: float) -> int:
    """For a full batch, which vLLM makes larger on large cards other than the A100."""
    num_rows = 1024 if gpu_bytes >= 70 * GIB else 256
    logits = sum(model.vocab_size for model in models) * VALUE_BYTES
    return num_rows * (logits + models[0].vocab_size * COUNT_BYTES) + CHUNK_BYTES


def layouts(models: Sequence[Shape], num_gpus: int) -> list[Layout]:
    """Every way to use all the GPUs, from the least waiting between them to the most."""
    sizes = [size for size in range(num_gpus, 0, -1) if num_gpus % size == 0]
    return [
        Layout(data, tensor, pipeline)
        for data, tensor, pipeline in product(sizes, repeat=3)
        if data * tensor * pipeline == num_gpus
        and all(model.splits(tensor) and pipeline <= model.num_layers for model in models)
    ]


def choose(models: Sequence[Shape], num_gpus: int, gpu_bytes: float, context: int) -> Layout | None:
    """The first layout that holds half as many requests as the roomiest. None if none holds one."""
    held = {way: way.requests(models, gpu_bytes, context) for way in layouts(models, num_gpus)}
    most = max(held.values())
    return next((way for way, count in held.items() if count and 2 * count >= most), None)
