"""Two CPU ranks behind the real server, against the oracle."""

import os
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from benchmarks.harness import Server
from conformative.processes import SERVE, Child, free_port
from tests.server.engine.engines import MIXED, STORY, TOLERANCE, request
from tests.server.engine.test_kinds import PAIRS
from tests.server.oracle import Oracle
from tests.server.tiny import tiny_pair

FLAGS = [
    "--dtype",
    "float32",
    "--expose-base",
    "--max-num-batched-tokens",
    "40",
    "--max-num-seqs",
    "8",
    "--model-impl",
    "transformers",
]
ENV = {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}


def worst_error(server, pair, ranks=1):
    oracle = Oracle(*pair)
    prompt = oracle.tokenizer.encode(f"<|im_start|>{STORY * 3}")
    cases = [*MIXED, {"base_prompt": "Once"}, {"base_prompt": STORY * 4}]

    def complete(seed, case):
        body = {"prompt": prompt, "max_tokens": 8, "logprobs": 0, "return_token_ids": True}
        rank = {"X-data-parallel-rank": str(seed % ranks)}
        reply = server.http.post("/v1/completions", json=body | case | {"seed": seed}, headers=rank)
        assert reply.is_success, server.log[-5000:]
        (choice,) = reply.json()["choices"]
        pairs = zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True)
        logprobs = [{i: SimpleNamespace(logprob=logprob)} for i, logprob in pairs]
        choices = [SimpleNamespace(token_ids=choice["token_ids"], logprobs=logprobs)]
        return SimpleNamespace(prompt_token_ids=prompt, outputs=choices), request(**case)

    with ThreadPoolExecutor(len(cases)) as pool:
        replies = list(pool.map(complete, range(len(cases)), cases))
    return max(oracle.worst_error(*reply) for reply in replies)


@pytest.fixture
def pair(tmp_path):
    return tiny_pair(tmp_path, base={"hidden_size": 32, "num_hidden_layers": 3})


@pytest.mark.parametrize(
    "kind", ["tensor", *(pytest.param(k, marks=pytest.mark.extended) for k in ("pipeline", "data"))]
)
def test_two_ranks(pair, kind):
    with Server(pair[0], "--base", pair[1], f"--{kind}-parallel-size=2", *FLAGS, env=ENV) as server:
        assert worst_error(server, pair, ranks=2 if kind == "data" else 1) < TOLERANCE


@pytest.mark.extended
@pytest.mark.parametrize("name", ["Qwen3-MoE", "Qwen3-MoE over a dense base"])
def test_experts_on_two_ranks(tmp_path, name):
    pair = tiny_pair(tmp_path, **PAIRS[name])
    flags = "--tensor-parallel-size=2", "--enable-expert-parallel", *FLAGS, "--model-impl=vllm"
    with Server(pair[0], "--base", pair[1], *flags, env=ENV) as server:
        assert "Local/global number of experts: 2/4" in server.log
        assert worst_error(server, pair) < TOLERANCE


@pytest.mark.extended
def test_two_nodes(pair):
    flags = [pair[0], "--base", pair[1], "--tensor-parallel-size=2", "--nnodes=2", *FLAGS]
    flags += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    second = Child([*SERVE, *flags, "--node-rank=1", "--headless"], env=os.environ | ENV)
    with second, Server(*flags, "--node-rank=0", env=ENV) as server:
        assert worst_error(server, pair) < TOLERANCE
