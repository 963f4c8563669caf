"""How a pair fits a number of GPUs, estimated from the models' shapes."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from math import prod

from conformative_server.pair.checkpoint import Checkpoint
from conformative_server.pair.config import PairConfig
from conformative_server.pair.shape import VALUE_BYTES, Place, Shape

GIB = 1 << 30
USABLE_SHARE = 0.92  # of a GPU's memory; the lower of vLLM's two defaults
WORKING_BYTES = 2 * GIB  # for the CUDA context, graphs and activations
CHUNK_SCORES = 1 << 24  # rows times token ids that the sampler works on at once
CHUNK_BYTES = 37 * CHUNK_SCORES  # the scores in float32, and typical sampling's work on them
COUNT_BYTES = 4  # vLLM counts each request's uses of each token id, for the penalties
# vLLM's batches on cards of at least this many GiB (the A100 apart): requests, and tokens.
BATCH_SIZES = {160: (1024, 16384), 70: (1024, 8192), 0: (256, 2048)}


def read_shape(checkpoint: Checkpoint, pair: PairConfig) -> Shape:
    """The shape of one of the pair's models, as the pair's settings change it."""
    quantization = pair.base_quantization if checkpoint.role == "base" else None
    shape = Shape.read(checkpoint.name, checkpoint.revision, quantization)
    if not pair.expose_base:
        return shape
    # Each tower may then read its own prompt, so no layer can free what has left its window.
    return replace(shape, caches=tuple(replace(cache, window=None) for cache in shape.caches))


@dataclass(frozen=True)
class Layout:
    data: int
    tensor: int
    pipeline: int

    def flags(self, models: Sequence[Shape]) -> list[str]:
        flags = [f"--{kind}-parallel-size {size}" for kind, size in vars(self).items() if size > 1]
        shares_experts = self.data * self.tensor > 1 and any(m.num_experts for m in models)
        return flags + ["--enable-expert-parallel"] * shares_experts

    @property
    def stages(self) -> list[Place]:
        return [Place(self.tensor, self.pipeline, at, self.data) for at in range(self.pipeline)]

    def weight_bytes(self, models: Sequence[Shape]) -> int:
        """On the fullest GPU."""
        return max(sum(model.weight_bytes(at) for model in models) for at in self.stages)

    def requests(self, models: Sequence[Shape], gpu_bytes: float, context: int) -> int:
        """How many requests of `context` tokens fit at once, over all replicas."""
        num_rows, num_tokens = next(v for gib, v in BATCH_SIZES.items() if gpu_bytes >= gib * GIB)
        logits = sum(model.vocab_size for model in models) * VALUE_BYTES
        sampler = num_rows * (logits + models[0].vocab_size * COUNT_BYTES) + CHUNK_BYTES
        in_flight = num_tokens * (self.pipeline + 1)  # One more batch waits behind the stages.

        def fitting(at: Place) -> int:
            weights = sum(model.weight_bytes(at) for model in models)
            room = USABLE_SHARE * gpu_bytes - WORKING_BYTES - sampler - weights
            first = sum(model.request_bytes(context, at, in_flight) for model in models)
            later = sum(model.request_bytes(context, at) for model in models)
            return max(0, 1 + int((room - first) // max(later, 1)))

        return self.data * min(map(fitting, self.stages))

    def longest_context(self, models: Sequence[Shape], gpu_bytes: float) -> int:
        """The most tokens that the models can read and the cache can hold for one request."""
        contexts = range(1, min(model.max_context for model in models) + 1)
        return bisect_left(contexts, True, key=lambda n: not self.requests(models, gpu_bytes, n))


def layouts(models: Sequence[Shape], num_gpus: int) -> list[Layout]:
    """Every way to use all the GPUs, from the least waiting between them to the most."""
    sizes = [size for size in range(num_gpus, 0, -1) if num_gpus % size == 0]
    ways = (Layout(*way) for way in product(sizes, repeat=3) if prod(way) == num_gpus)
    return [way for way in ways if all(model.splits(way.stages[0]) for model in models)]


def choose(models: Sequence[Shape], num_gpus: int, gpu_bytes: float, context: int) -> Layout | None:
    """The first layout that holds half as many requests as the roomiest. None if none holds one."""
    held = {way: way.requests(models, gpu_bytes, context) for way in layouts(models, num_gpus)}
    most = max(held.values(), default=0)
    return next((way for way, count in held.items() if count and 2 * count >= most), None)
