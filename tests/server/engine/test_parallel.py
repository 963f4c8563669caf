"""Two CPU ranks behind the real server, against the oracle."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from benchmarks.harness import Server
from tests.server.engine.engines import MIXED, STORY, TOLERANCE, request
from tests.server.oracle import Oracle
from tests.server.tiny import tiny_pair


@pytest.mark.parametrize(
    "kind", ["tensor", *(pytest.param(k, marks=pytest.mark.extended) for k in ("pipeline", "data"))]
)
def test_two_ranks(tmp_path, kind):
    instruct, base = tiny_pair(tmp_path, base={"hidden_size": 32, "num_hidden_layers": 3})
    oracle = Oracle(instruct, base)
    prompt = oracle.tokenizer.encode(f"<|im_start|>{STORY * 3}")
    cases = [*MIXED, {"base_prompt": "Once"}, {"base_prompt": STORY * 4}]
    flags = f"""
        {instruct} --base {base} --{kind}-parallel-size 2 --dtype float32 --expose-base
        --max-num-batched-tokens 40 --max-num-seqs 8 --model-impl transformers
    """.split()

    def complete(seed, case):
        body = {"prompt": prompt, "max_tokens": 8, "logprobs": 0, "return_token_ids": True}
        rank = {"X-data-parallel-rank": str(seed % 2)} if kind == "data" else {}
        reply = server.http.post("/v1/completions", json=body | case | {"seed": seed}, headers=rank)
        assert reply.is_success, server.log[-5000:]
        (choice,) = reply.json()["choices"]
        pairs = zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True)
        logprobs = [{i: SimpleNamespace(logprob=logprob)} for i, logprob in pairs]
        choices = [SimpleNamespace(token_ids=choice["token_ids"], logprobs=logprobs)]
        return SimpleNamespace(prompt_token_ids=prompt, outputs=choices), request(**case)

    with Server(*flags, env={"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}) as server:
        with ThreadPoolExecutor(len(cases)) as pool:
            replies = list(pool.map(complete, range(len(cases)), cases))
        assert all(oracle.worst_error(*reply) < TOLERANCE for reply in replies)
