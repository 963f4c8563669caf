"""Spread as docs/diverse.md states it, word by word in float64, with none of the product's code."""

import math
from collections import Counter
from functools import cached_property

import torch

from tests.server.oracle import EDGE, model


class SpreadOracle:
    """For a base narrow enough to keep every axis, and prompts with no task word but "story"."""

    def __init__(self, oracle):
        self.oracle, self.tokenizer = oracle, oracle.tokenizer
        self.size, shared = len(oracle.tokenizer), len(oracle.base_tokenizer)
        self.markers = set(oracle.control_ids) - {oracle.base_tokenizer.eos_token_id}
        self.weights, self.steered = [0.0] * self.size, torch.zeros(self.size, dtype=torch.bool)
        rank = 0
        for token in sorted(set(range(shared)) - set(oracle.control_ids)):
            text = self.tokenizer.decode([token])
            if any(letter.isalpha() for letter in text):
                rank += 1
                self.weights[token] = min(1, max(0, math.log(rank / 300, 2000 / 300)))
                self.steered[token] = rank > 300 and not text[0].islower()

    @cached_property
    def vectors(self):
        shared = len(self.oracle.base_tokenizer)
        table = model(self.oracle.base).lm_head.weight.detach()[:shared]
        factor = torch.linalg.cholesky(table[::3].T.cov())
        white = torch.linalg.solve(factor, (table - table.mean(0)).T).T
        vectors = torch.zeros(self.size, table.shape[1], dtype=torch.float64)
        vectors[:shared] = white / white.norm(dim=1, keepdim=True)
        return vectors * torch.tensor(self.weights)[:, None]

    def gist(self, tokens, words):
        total = self.vectors[list(set(tokens))].sum(0)
        return total / math.sqrt(total @ total + words)

    def after_marker(self, tokens):
        places = [i for i, token in enumerate(tokens) if token in self.markers]
        return places[-1] + 1 if places else None

    def reply(self, prompt, past):
        """The reply's text so far, and how many of its tokens were generated."""
        if self.oracle.spans and (restart := self.after_marker(past)):
            return past[restart:], len(past) - restart
        return [*prompt[self.after_marker(prompt) or len(prompt) :], *past], len(past)

    def topic(self, prompt):
        empty = self.tokenizer.apply_chat_template(
            [{"role": "user", "content": ""}], tokenize=False
        )
        own = Counter(prompt[: self.after_marker(prompt)]) - Counter(self.tokenizer.encode(empty))
        return [token for token in own if self.tokenizer.decode([token]) != " story"]

    def step(self, mixed, prompt, past, siblings, options):
        """`siblings` holds the prompt and the generated tokens of each."""
        own, age = self.reply(prompt, past)
        if self.oracle.gamma(prompt, past, options | {"gamma": 0}) == 1:  # inside a span
            return mixed
        topic, count = self.gist(self.topic(prompt), 4), max(len(siblings), 7)
        heading = torch.zeros_like(topic)
        for sibling in siblings:
            said = self.gist(self.reply(*sibling)[0], 25)
            heading += 350 * (0.34 * said.norm() * topic - said) / count
        bonus = (self.vectors @ heading).clamp(max=3)
        for token in own[-64:]:
            bonus[token] -= 3.5 * self.weights[token] * len(siblings) / count
        strength = options["spread"] * max(0, 1 - age / 256)
        mixed = (mixed * (1 + 0.27 * strength * len(siblings) / count)).log_softmax(0)
        words = mixed[self.steered]
        if words.isfinite().any():
            moved = words + strength * bonus[self.steered]
            mixed = mixed.masked_scatter(self.steered, moved.log_softmax(0) + words.logsumexp(0))
        return mixed

    def worst_error(self, prompt, choice, params, siblings_at):
        """`siblings_at(t)` is what the siblings had written when token `t` was drawn."""
        reply, errors = list(choice.token_ids), []
        nuclei = self.oracle.steps(prompt, reply, params, [0, -EDGE, EDGE])
        for t, token in enumerate(reply):
            state = prompt, reply[:t], siblings_at(t), params.extra_args
            expected = (self.step(mixed[t], *state)[token].item() for mixed in nuclei)
            errors.append(min(abs(choice.logprobs[t][token].logprob - e) for e in expected))
        return max(errors)
