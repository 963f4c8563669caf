"""What a cheaper base costs: the KL divergence from the exact mixture to the cheaper one.

    python -m benchmarks.base_cost INSTRUCT '{"base_quantization": "int8"}' '{"base": "SMALLER"}'

The exact pair writes stories. At every eighth token of each, every pair reports the whole
distribution that it would sample from. The instruct model alone is listed for scale.
"""

import json
import os
import sys

import numpy as np

from conformative_server.offline import load

TOPICS = ["a lighthouse", "a lost letter", "the last train", "a wager", "two rivals", "a flood"]
STORY_TOKENS, STRIDE = 96, 8


def distributions(llm, contexts, **options):  # [len(contexts), vocab] log-probabilities
    from vllm import SamplingParams

    params = SamplingParams(
        max_tokens=1, logprobs=-1, flat_logprobs=True, detokenize=False, extra_args=options
    )
    rows = np.empty((len(contexts), llm.model_config.get_vocab_size()))
    for row, context in zip(rows, contexts, strict=True):
        (output,) = llm.generate({"prompt_token_ids": context}, params, use_tqdm=False)
        logprobs = output.outputs[0].logprobs
        row[logprobs.token_ids] = logprobs.logprobs
    return rows


def write_contexts(llm):
    from vllm import SamplingParams

    chats = [[{"role": "user", "content": f"Write a story about {topic}."}] for topic in TOPICS]
    params = SamplingParams(max_tokens=STORY_TOKENS, min_tokens=STORY_TOKENS, seed=0)
    return [
        [*story.prompt_token_ids, *story.outputs[0].token_ids[:length]]
        for story in llm.chat(chats, params, use_tqdm=False)
        for length in range(0, STORY_TOKENS, STRIDE)
    ]


def divergence(exact, other):
    """Over the tokens valid in both: rounding can move the edge of the nucleus by a token."""
    valid = np.isfinite(exact) & np.isfinite(other)
    p, q = (np.where(valid, np.exp(x), 1e-300) for x in (exact, other))
    p, q = p / p.sum(1, keepdims=True), q / q.sum(1, keepdims=True)
    return (p * np.log(p / q)).sum(1).mean()


def main(instruct, *variants):
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    common = {"max_logprobs": -1, "max_model_len": 256, "kv_cache_memory_bytes": 1 << 28}
    llm = load(instruct, **common)
    contexts = write_contexts(llm)
    exact = distributions(llm, contexts)
    results = {"no base": divergence(exact, distributions(llm, contexts, gamma=1))}
    for variant in variants:
        llm.llm_engine.engine_core.shutdown()
        llm = load(instruct, **common, **json.loads(variant))
        results[variant] = divergence(exact, distributions(llm, contexts))
    for name, nats in results.items():
        print(f"KL {nats:.4f} nats a token over {len(contexts)} places: {name}")


if __name__ == "__main__":
    main(*sys.argv[1:])
