"""Real vLLM engines in the test's own process, and the check against the oracle."""

import gc
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import pytest

from benchmarks.made_up import made_up_tokenizers
from conformative_server.offline import load
from tests.conftest import ON_GPU
from tests.server.tiny import SHAPE, tiny_pair

TOLERANCE = 1e-3
STORY = "Writing prompt: A lighthouse keeper finds a door at the foot of the stairs. Write a story"

# One batch holds all of these.
MIXED = [
    {},
    {"gamma": 0.0, "temperature": 0.7},
    {"gamma": 1.0},
    {"gamma": 0.25, "temperature": 1.3, "top_p": 0.8, "control_tokens": "mix"},
    {"gamma": 0.75, "base_context": "same"},
    {"gamma": 0.3, "temperature": 0},
]


SMALL = {"dtype": "float32", "kv_cache_memory_bytes": 64 << 20}
if ON_GPU:  # Several engines share the card, and only test_modes.py pays for compilation.
    SMALL |= {"gpu_memory_utilization": 0.05, "enforce_eager": True, "block_size": 32}

cpu_only = pytest.mark.skipif(ON_GPU, reason="is about the CPU platform")

# A GPU's kernels take a vocabulary in large blocks. On a CPU a small one halves the tests' time.
WORDS = SHAPE["vocab_size"] if ON_GPU else 2560
PADDED = WORDS + 128  # rows of a model whose tokenizer has a few more


def made_up_pair(*args, both=None, **settings):
    """A tiny pair that needs no model hub."""
    both = {"vocab_size": WORDS} | (both or {})
    tokenizers = partial(made_up_tokenizers, WORDS, STORY)
    return tiny_pair(*args, both=both, tokenizers=tokenizers, **settings)


@contextmanager
def engine(instruct, base, **settings):
    settings = SMALL | settings
    llm = load(instruct, base, disable_log_stats=False, **settings)
    try:
        yield llm
    finally:
        with patch.object(gc, "collect"):  # Each takes a second, and one is enough.
            llm.llm_engine.engine_core.shutdown()
        del llm
        gc.collect()


def request(seed=0, **fields):
    """Sampling parameters from one flat mapping of vLLM's fields and our options."""
    from vllm import SamplingParams

    from conformative.options import Options

    ours = {name: fields.pop(name) for name in Options.model_fields if name in fields}
    return SamplingParams(**{"max_tokens": 8, "logprobs": 0} | fields, seed=seed, extra_args=ours)


def chat(llm, text=STORY):
    messages = [{"role": "user", "content": text}]
    return llm.get_tokenizer().apply_chat_template(
        messages, add_generation_prompt=True, tokenize=False
    )


def worst_error(llm, oracle, cases=MIXED, prompts=None, **generate):
    """Run the cases as one batch, and compare every sampled token with the oracle."""
    params = [request(seed, **case) for seed, case in enumerate(cases)]
    outputs = llm.generate(prompts or [chat(llm)] * len(cases), params, use_tqdm=False, **generate)
    return max(map(oracle.worst_error, outputs, params))


def counter(llm, name):
    return sum(metric.value for metric in llm.get_metrics() if metric.name == f"vllm:{name}")


def runner(llm):
    return llm.collective_rpc(lambda worker: worker.model_runner)[0]
