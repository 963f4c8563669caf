"""Each function that the CPU platform puts in, against the original that a GPU runs.

Triton interprets the originals. One at a time goes back in, and the same batch must come out.
"""

from pkgutil import resolve_name

import pytest

from tests.server.engine.engines import STORY, engine, made_up_pair, request


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    # Two kinds of layer give two block tables.
    pair = made_up_pair(tmp_path_factory.mktemp("pair"), "mistral", base={"sliding_window": 16})
    limits = {"max_num_batched_tokens": 40, "max_num_seqs": 4}
    drafts = {"model": pair[0], "num_speculative_tokens": 2, "draft_sample_method": "probabilistic"}
    limits["speculative_config"] = drafts
    with engine(*pair, enable_prefix_caching=False, **limits) as llm:
        yield llm


def run_batch(llm):
    from vllm.sampling_params import StructuredOutputsParams

    few = llm.get_tokenizer().encode(" a door the")
    cases = [
        {"temperature": 0.8, "top_k": 50, "top_p": 0.8, "min_p": 0.02, "logprobs": 3},
        {"typical_p": 0.7, "logit_bias": {2: 30.0, 77: 9.0}, "min_tokens": 3},
        {"allowed_token_ids": few, "repetition_penalty": 3.0, "frequency_penalty": 1.0},
        {"allowed_token_ids": few, "bad_words": ["a a", "door"], "presence_penalty": -1.0},
        {"structured_outputs": StructuredOutputsParams(regex="[a-f]{40}"), "gamma": 1.0},
        {"xtc_probability": 0.5, "n": 2, "top_k": 50},
    ]
    params = [request(seed, max_tokens=4, **case) for seed, case in enumerate(cases)]
    outputs = llm.generate([STORY * 2, *[STORY] * 5], params, use_tqdm=False)
    steps = [step for output in outputs for step in output.outputs[0].logprobs]
    return {(t, i, p.rank): p.logprob for t, step in enumerate(steps) for i, p in step.items()}


def test_each_original_gives_the_same_batch(llm, monkeypatch):
    from vllm.triton_utils import dispatcher
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

    from conformative_server.cpu import batch, mixing, processors, sampling, speculation

    expected, unused = run_batch(llm), []
    modules = batch, mixing, processors, sampling, speculation
    # That one has noise of its own. test_speculation.py holds it to the oracle.
    for name in (n for m in modules for n in m.REPLACEMENTS if not n.endswith("rejection_sample")):
        original = Counted(dispatcher._registry[name][0])
        assert not isinstance(original.original, dispatcher.KernelOverride), name
        if name.endswith("apply_top_k_top_p"):  # Its Triton kernel cannot be interpreted.
            original = Counted(apply_top_k_top_p_pytorch)
        with monkeypatch.context() as patch:
            patch.setattr(resolve_name(name), "_impl", original)
            assert run_batch(llm) == pytest.approx(expected, abs=1e-4), name
        if not original.calls:
            unused.append(name.rpartition(".")[2])
    assert unused == ["post_update_num_computed_tokens"]  # test_parallel's pipeline covers it


class Counted:
    def __init__(self, original):
        self.original, self.calls = original, 0

    def __call__(self, *args, **kwargs):
        self.calls += 1
        return self.original(*args, **kwargs)

    def __getitem__(self, grid):
        self.calls += 1
        return self.original[grid]
