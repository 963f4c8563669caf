"""The Transformers loop must do the server's job, and no more work than it needs."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from conformative_server.commands.bench.peer import TransformersPair
from conformative_server.commands.bench.workload import PACE_STEPS, Cell, Job, shared_length

CONTROL = np.arange(17)  # SmolLM2's special tokens. Its base knows only the first.
LINE_BREAK = 198


@pytest.fixture(scope="module")
def peer(small_pair):
    return TransformersPair(*small_pair, "float32", "cpu")


@pytest.fixture(scope="module")
def tokenizer(small_pair):
    return AutoTokenizer.from_pretrained(small_pair[0])


@pytest.fixture(scope="module")
def oracle(small_pair):
    """The next token's probabilities, with no cache and no batch."""
    models = [AutoModelForCausalLM.from_pretrained(n, dtype=torch.float64) for n in small_pair]

    @torch.no_grad()
    def probabilities(ids, gamma):
        plain = [LINE_BREAK if i in CONTROL[1:] else i for i in ids]
        p, q = (
            model(torch.tensor([read]), logits_to_keep=1).logits[0, -1].softmax(-1).numpy()
            for model, read in zip(models, (ids, plain), strict=True)
        )
        order = np.argsort(-p)
        p[order[np.searchsorted(p[order].cumsum(), 0.95) + 1 :]] = 0
        p /= p.sum()
        mixed = p**gamma * q ** (1 - gamma)
        mixed[CONTROL] = 0
        mixed *= (1 - p[CONTROL].sum()) / mixed.sum()
        mixed[CONTROL] = p[CONTROL]
        return mixed

    return probabilities


def test_every_step_of_a_chat_has_the_oracles_distribution(peer, tokenizer, oracle, monkeypatch):
    seen, multinomial = [], torch.Tensor.multinomial
    monkeypatch.setattr(
        torch.Tensor, "multinomial", lambda p, n: seen.append(p) or multinomial(p, n)
    )
    torch.manual_seed(0)
    job = Cell(2, 2, "chat").job(tokenizer, gamma=0.3)
    replies = peer.run(job)

    assert len(replies) == len(seen) == 6
    assert any(step[:, CONTROL].any() for step in seen)
    for row, prompt in enumerate(job.prompts):
        ids, steps = list(prompt), iter(seen)
        for reply in replies[row::2]:
            for token_id in reply.token_ids:
                actual, expected = next(steps)[row].numpy(), oracle(ids, 0.3)
                assert np.abs(actual - expected).sum() < 2e-3
                np.testing.assert_allclose(actual[CONTROL], expected[CONTROL], rtol=1e-2)
                ids.append(token_id)
            ids += job.follow_ups[0]


def test_tokens_are_drawn_from_that_distribution(peer, oracle):
    torch.manual_seed(0)
    prompt, count = [1, 500, 600, 2], 150
    drawn = [reply.token_ids[0] for reply in peer.run(Job([prompt] * count, [], 1, 0.5))]
    p = oracle(prompt, 0.5)
    assert p[drawn].all()
    surprise = -np.log(p[p > 0])
    mean = p[p > 0] @ surprise
    error = np.sqrt(p[p > 0] @ (surprise - mean) ** 2 / count)
    assert abs(-np.log(p[drawn]).mean() - mean) < 3 * error


def test_no_token_is_read_twice_and_only_last_positions_get_logits(peer, tokenizer):
    job = Cell(3, 2, "chat").job(tokenizer, gamma=0.5)
    shared, read, scored = shared_length(job.prompts), [], []
    for model in peer.models:
        with (
            model.model.embed_tokens.register_forward_pre_hook(
                lambda _, x: read.append(x[0].shape)
            ),
            model.lm_head.register_forward_pre_hook(lambda _, x: scored.append(x[0].shape[1])),
        ):
            peer.run(job)
    own, next_turn = len(job.prompts[0]) - shared, [(3, 1 + len(job.follow_ups[0])), (3, 1)]
    assert read == [(1, shared), (3, own), (3, 1), *next_turn, *next_turn] * 2
    assert set(scored) == {1}


def test_past_its_limit_it_stops_once_it_has_a_pace(peer, tokenizer):
    replies = peer.run(Cell(2, 9, "chat").job(tokenizer, gamma=0.5), limit_s=0)
    assert [len(reply.token_ids) for reply in replies] == [PACE_STEPS + 1] * 2


def test_prompts_differ_and_long_ones_share_next_to_nothing(tokenizer):
    stories = Cell(256, 128).job(tokenizer, 0.5).prompts
    assert len(set(map(tuple, stories))) == 256
    assert len(set(map(len, stories))) == 1
    long = Cell(3, 128, "long").job(tokenizer, 0.5).prompts
    assert set(map(len, long)) == {2000}
    assert shared_length(long) < 40
