"""Drafts, checked against the mixed distribution. Tiny pairs with few tokens accept many."""

from collections import defaultdict
from itertools import pairwise, product

import pytest
import torch
from scipy.stats import chisquare
from transformers import AutoModelForCausalLM

from tests.server.engine.engines import (
    MIXED,
    PADDED,
    STORY,
    TOLERANCE,
    chat,
    counter,
    engine,
    made_up_pair,
    request,
    worst_error,
)
from tests.server.engine.test_sampling import END_THINK, OPTIONS, THINK
from tests.server.oracle import Oracle
from tests.server.tiny import write_model

FEW = [81, 82, 83]  # a, b and c


@pytest.fixture(scope="module")
def oracle(tmp_path_factory):
    folder, tags = tmp_path_factory.mktemp("pair"), ["<think>", "</think>"]
    pair = made_up_pair(folder, instruct={"vocab_size": PADDED}, added_tokens=tags)
    return Oracle(*pair, control_ids=(*range(17), THINK, END_THINK), spans={THINK: END_THINK})


@pytest.fixture(scope="module")
def draft(oracle, tmp_path_factory):
    """A model that proposes the same few tokens after any text, some more often than others."""
    folder = tmp_path_factory.mktemp("draft")
    write_model(folder, "llama", oracle.tokenizer, seed=3, stop_id=2, vocab_size=PADDED)
    model = AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    for weight in model.parameters():
        weight.zero_()
    model.model.embed_tokens.weight[:] = model.model.norm.weight[:] = 1
    model.lm_head.weight[[*FEW, THINK, END_THINK], 0] = torch.tensor([32.0, 31, 30, 31, 31])
    model.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="class")
def llm(oracle, draft, method):
    drafts = {
        "sampled": {"model": draft, "draft_sample_method": "probabilistic"},
        "greedy": {"model": draft},
        "ngram": {"method": "ngram", "prompt_lookup_max": 1},
    }[method] | {"num_speculative_tokens": 3}
    drafts["num_speculative_tokens_per_batch_size"] = [(1, 16, 3)]  # A CPU would draft fewer.
    limits = {"max_num_batched_tokens": 96, "max_num_seqs": 16, "max_model_len": 128}
    with engine(
        oracle.instruct,
        oracle.base,
        speculative_config=drafts,
        expose_base=True,
        num_gpu_blocks_override=13,
        **limits,
    ) as llm:
        yield llm


def accepted(llm):
    return counter(llm, "spec_decode_num_accepted_tokens")


METHODS = ["sampled", *(pytest.param(m, marks=pytest.mark.extended) for m in ("greedy", "ngram"))]


@pytest.mark.parametrize("method", METHODS, scope="class")
class TestDrafts:
    def test_every_option_matches_when_preempted(self, llm, oracle):
        likely = {"logit_bias": dict.fromkeys(FEW, 12.0)}
        penalised = {"repetition_penalty": 1.2, "frequency_penalty": 0.3, "max_tokens": 16}
        before = accepted(llm), counter(llm, "num_preemptions")
        cases = [likely | case for case in (*OPTIONS, *MIXED, penalised)]
        prompts = [{"prompt_token_ids": [800 + i] * 22 + FEW * 2} for i in range(len(cases))]
        assert worst_error(llm, oracle, cases, prompts) < TOLERANCE
        assert accepted(llm) > before[0] + 10 and counter(llm, "num_preemptions") > before[1]

    def test_reasoning_opens_and_closes_within_a_draft(self, llm, oracle):
        case = {"allowed_token_ids": [*FEW[:2], THINK, END_THINK], "gamma": 0.0, "max_tokens": 20}
        case |= {"temperature": 2.0, "truncate": False}
        before = accepted(llm)
        assert worst_error(llm, oracle, [case] * 4) < TOLERANCE
        assert accepted(llm) > before + 10

    def test_grammars_and_bad_words_hold_at_each_drafted_token(self, llm):
        from vllm.sampling_params import StructuredOutputsParams

        grammar = StructuredOutputsParams(regex="(ab|c)+")
        bias, before = {"logit_bias": dict.fromkeys(FEW, 30.0), "max_tokens": 12}, accepted(llm)
        params = [request(seed, structured_outputs=grammar, **bias) for seed in range(4)]
        params += [request(seed, bad_words=["ab"], **bias) for seed in range(4)]
        outputs = llm.generate([chat(llm)] * 8, params, use_tqdm=False)
        steps = [set(pairwise(output.outputs[0].token_ids)) for output in outputs]
        assert all((x == FEW[0]) == (y == FEW[1]) for own in steps[:4] for x, y in own)
        assert not any((FEW[0], FEW[1]) in own for own in steps[4:])
        assert accepted(llm) > before

    def test_replies_are_drawn_from_the_mixed_distribution(self, llm, oracle):
        """All but a reply's first token are drafted. Each is counted with the text before it."""
        prompt, case = FEW * 2, {"allowed_token_ids": FEW, "truncate": False, "temperature": 1.5}
        params = request(n=800, max_tokens=5, gamma=0.5, logprobs=None, **case)
        (output,) = llm.generate({"prompt_token_ids": prompt}, params, use_tqdm=False)
        counts = defaultdict(lambda: torch.zeros(len(FEW)))
        for reply, end in product((choice.token_ids for choice in output.outputs), range(1, 5)):
            counts[tuple(reply[:end])][FEW.index(reply[end])] += 1
        counts = {past: own for past, own in counts.items() if own.sum() >= 20}
        observed = torch.stack([*counts.values()]).double()

        def chances(gamma):  # [histories, tokens]
            params = request(gamma=gamma, **case)
            rows = [oracle.distributions(prompt, [*past, 0], params)[-1, FEW] for past in counts]
            return torch.stack(rows).exp()

        def z_score(p):
            """Of how much the base favoured the tokens that were drawn."""
            centred = favour - (p * favour).sum(1, keepdim=True)
            return (observed * centred).sum() / (totals * p * centred**2).sum().sqrt()

        low, true, high = map(chances, (0.4, 0.5, 0.6))
        totals, favour = observed.sum(1, keepdim=True), (low / high).log()
        fit = chisquare(observed.flatten(), (totals * true).flatten(), ddof=len(observed) - 1)
        assert fit.pvalue > 0.01 and abs(z_score(true)) < 2.5
        assert z_score(low) < -3 and z_score(high) > 3

    def test_a_row_with_no_token_fails_only_its_request(self, llm, oracle):
        stuck = request(allowed_token_ids=FEW[:1], bad_words=["aaa"])
        failed, fine = llm.generate([STORY] * 2, [stuck, request()], use_tqdm=False)
        assert (failed.outputs[0].finish_reason, list(failed.outputs[0].token_ids)) == (
            "error",
            FEW[:1] * 2,
        )
        assert oracle.worst_error(fine, request()) < TOLERANCE

    def test_base_prompt_is_refused(self, llm):
        with pytest.raises(Exception, match=r"base_prompt: .* speculative"):
            llm.generate(STORY, request(base_prompt="Once"))


def test_on_a_cpu_a_full_batch_drafts_nothing_and_a_seed_repeats_regardless(oracle, draft):
    from vllm.platforms import current_platform

    if not current_platform.is_cpu():
        pytest.skip("a GPU keeps vLLM's own rules")
    drafts = {"model": draft, "draft_sample_method": "probabilistic", "num_speculative_tokens": 3}
    params = [request(seed, allowed_token_ids=FEW, max_tokens=12) for seed in range(20)]
    with engine(oracle.instruct, oracle.base, speculative_config=drafts, max_num_seqs=20) as llm:
        together = llm.generate([{"prompt_token_ids": FEW}] * 20, params, use_tqdm=False)
        assert counter(llm, "spec_decode_num_draft_tokens") == 0
        for own, expected in zip(params[:6], together, strict=False):
            (alone,) = llm.generate({"prompt_token_ids": FEW}, own, use_tqdm=False)
            assert alone.outputs[0].token_ids == expected.outputs[0].token_ids
        assert accepted(llm) > 10
