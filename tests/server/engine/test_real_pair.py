"""SmolLM2-135M and its Instruct, against the oracle."""

import pytest

from tests.server.engine.engines import (
    MIXED,
    STORY,
    TOLERANCE,
    chat,
    counter,
    engine,
    request,
    worst_error,
)
from tests.server.oracle import Oracle
from tests.server.tiny import BASE, INSTRUCT

QUESTIONS = [
    "What is the capital of Canada?",
    "Why is the sky blue?",
    "Who wrote Hamlet?",
    "What do bees make?",
    "How many legs has a spider?",
    "What is ice made of?",
    "Where do penguins live?",
    "What does a compass show?",
]


@pytest.fixture(scope="module")
def oracle():
    return Oracle(INSTRUCT, BASE)


class TestFloat32:
    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls):
        limits = {"max_model_len": 128, "max_num_batched_tokens": 32, "max_num_seqs": 8}
        with engine(INSTRUCT, BASE, num_gpu_blocks_override=9, **limits) as llm:
            yield llm

    def test_chunked_prefill_cache_hits_and_preemption(self, llm, oracle):
        cases = [case | {"max_tokens": 20, "ignore_eos": True} for case in MIXED]
        assert worst_error(llm, oracle, cases) < TOLERANCE
        assert len(llm.get_tokenizer().encode(chat(llm))) > 32
        assert counter(llm, "prefix_cache_hits") > 0
        assert counter(llm, "num_preemptions") > 0

    @pytest.mark.extended
    def test_base_prompt(self, oracle):
        cases = [{"base_prompt": "A story:"}, {"base_prompt": f"{STORY}\n\n" * 4}]
        with engine(INSTRUCT, BASE, max_model_len=128, expose_base=True) as llm:
            assert worst_error(llm, oracle, cases) < TOLERANCE


class TestBfloat16:
    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls):
        with engine(INSTRUCT, BASE, dtype="bfloat16", kv_cache_memory_bytes=1 << 30) as llm:
            yield llm

    def test_logprobs(self, llm, oracle):
        params = [request(seed, **case) for seed, case in enumerate(MIXED[:4])]
        outputs = llm.generate([chat(llm)] * len(params), params, use_tqdm=False)
        errors = [
            oracle.worst_error(*pair, edge=0.01) for pair in zip(outputs, params, strict=True)
        ]
        print(errors)
        assert max(errors) < 0.3  # bfloat16 spaces logits of this size 0.125 apart

    def ended(self, llm, questions, n, **options):
        params = request(n=n, max_tokens=128, logprobs=None, skip_special_tokens=False, **options)
        outputs = llm.generate([chat(llm, q) for q in questions], params, use_tqdm=False)
        choices = [choice for output in outputs for choice in output.outputs]
        assert not any("<|" in choice.text for choice in choices)
        return sum(choice.finish_reason == "stop" for choice in choices) / len(choices)

    @pytest.mark.extended
    def test_replies_end_as_often_as_the_instruct_models(self, llm):
        questions = [f"{question} Answer in one sentence." for question in QUESTIONS]
        shares = [self.ended(llm, questions, 12, gamma=gamma) for gamma in (1.0, 0.5)]
        print(shares)
        assert shares[1] >= shares[0] - 0.05

    @pytest.mark.extended
    def test_one_word_answers_end_even_at_gamma_0(self, llm):
        question = ["Capital of Canada? One word."]
        shares = [self.ended(llm, question, 64, gamma=gamma) for gamma in (1.0, 0.5, 0.0)]
        print(shares)
        assert min(shares) >= shares[0] - 0.1  # three standard errors of a share near 0.95


@pytest.mark.extended
def test_a_smaller_base():
    pair = "HuggingFaceTB/SmolLM2-360M-Instruct", BASE
    with engine(*pair, max_model_len=128) as llm:
        assert worst_error(llm, Oracle(*pair), MIXED[:2]) < TOLERANCE


@pytest.mark.extended
def test_compiled_cold_then_warm(oracle, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    for _ in "cold", "warm":
        with engine(
            INSTRUCT,
            BASE,
            compilation_config={"mode": 3},
            model_impl="transformers",
            max_model_len=128,
        ) as llm:
            assert worst_error(llm, oracle) < TOLERANCE
