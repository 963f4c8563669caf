"""Spread as docs/diverse.md states it, word by word in float64, with none of the product's code."""

import math
from collections import Counter
from functools import cache, cached_property

import torch

from tests.server.oracle import EDGE, model


class SpreadOracle:
    """For a base narrow enough to keep every axis, and no task words but "story" and "user"."""

    def __init__(self, oracle):
        self.oracle, self.tokenizer = oracle, oracle.tokenizer
        self.size, shared = len(oracle.tokenizer), len(oracle.base_tokenizer)
        self.markers = set(oracle.control_ids) - {oracle.base_tokenizer.eos_token_id}
        self.weights, self.frequencies = torch.zeros(2, self.size, dtype=torch.float64)
        self.starts_word, self.words = torch.zeros(self.size, dtype=torch.bool), {}
        self.steered, rank = torch.zeros(self.size, dtype=torch.bool), 0
        for token in sorted(set(range(shared)) - set(oracle.control_ids)):
            text = self.tokenizer.decode([token])
            if any(letter.isalpha() for letter in text):
                rank += 1
                self.weights[token] = min(1, max(0, math.log(rank / 100, 20_000 / 100)))
                self.frequencies[token] = 1 / rank
                self.starts_word[token] = not text[0].islower()
                self.steered[token] = self.starts_word[token] and rank > 300
                self.words[token] = text.strip().lower()
        self.frame = cache(self.frame)
        empty = [{"role": "user", "content": ""}]
        chat = self.tokenizer.apply_chat_template(empty, add_generation_prompt=True)
        self.template, self.role = Counter(chat["input_ids"]), self.tokenizer.encode("assistant\n")

    @cached_property
    def vectors(self):
        shared = len(self.oracle.base_tokenizer)
        table = model(self.oracle.base).lm_head.weight.detach()[:shared]
        common, frequencies = table[:16_384], self.frequencies[:16_384]
        factor = torch.linalg.cholesky(common.T.cov(aweights=frequencies))
        white = torch.linalg.solve(factor, (table - frequencies @ common / frequencies.sum()).T).T
        vectors = torch.zeros(self.size, table.shape[1], dtype=torch.float64)
        vectors[:shared] = white / white.norm(dim=1, keepdim=True)
        return vectors * self.weights[:, None]

    def gist(self, reply):
        vectors = self.vectors[list(reply)[-256:]]
        places = torch.arange(1, len(vectors) + 1, dtype=torch.float64)
        total = (10 / (10 + places)).sqrt() @ vectors
        return total / math.sqrt(total @ total + 1.4)

    def after_marker(self, tokens):
        places = [i for i, token in enumerate(tokens) if token in self.markers]
        return places[-1] + 1 if places else None

    def split(self, prompt):
        """What was asked, and the incipit."""
        start = self.after_marker(prompt) or len(prompt)
        if prompt[start : start + len(self.role)] == self.role:
            start += len(self.role)
        return tuple(prompt[:start]), prompt[start:]

    def reply(self, prompt, past):
        """The reply's text so far, and how many of its tokens were generated."""
        if self.oracle.spans and (restart := self.after_marker(past)):
            return past[restart:], len(past) - restart
        return [*self.split(prompt)[1], *past], len(past)

    def topic(self, asked):
        own = Counter(asked) - self.template
        tokens = [token for token in own if self.words.get(token) not in ("story", "user")]
        total = self.vectors[tokens].sum(0)
        return total / math.sqrt(total @ total + 0.5)

    def frame(self, asked):
        own = {self.words.get(token) for token in Counter(asked) - self.template}
        added = {self.words.get(token) for token in asked} - own
        return [
            token
            for token, word in self.words.items()
            if word in ("prompt", "story")
            or (word in added and (token in self.template or word in ("user", "assistant")))
        ]

    def headings(self, prompt, past, siblings):
        """The two headings, and the freedom that the incipit leaves."""
        asked, incipit = self.split(prompt)
        own, topic = self.gist(self.reply(prompt, past)[0]), self.topic(asked)
        unit = topic / topic.norm() if topic.any() else topic
        push, pull, apart = torch.zeros(3, len(topic), dtype=torch.float64)
        for sibling in siblings:
            away = 1500 * self.gist(self.reply(*sibling)[0]) + 8 * own
            push -= away - (away @ unit) * unit
            aim = 6.3 * (own.norm() + 0.1) * topic.norm() / math.sqrt(len(topic))
            pull += 450 * (aim - own @ unit) * unit
            apart += self.gist(incipit) - self.gist(self.split(sibling[0])[1])
        count = max(len(siblings), 7)
        freedom = max(0, 1 - (apart / count).norm() / 0.8)
        return (freedom * push + 30 * apart) / count, pull / count, freedom

    def step(self, mixed, prompt, past, siblings, options):
        """`siblings` holds the prompt and the generated tokens of each."""
        own, age = self.reply(prompt, past)
        if self.oracle.gamma(prompt, past, options | {"gamma": 0}) == 1:  # inside a span
            return mixed
        strength, quorum = options["spread"] * max(0, 1 - age / 256), min(len(siblings) / 7, 1)
        *headings, freedom = self.headings(prompt, past, siblings)
        bonus = sum((self.vectors @ heading).clamp(max=6.5) for heading in headings)
        for token in own[-64:]:
            bonus[token] -= 4 * self.weights[token] * quorum
        sharp = strength * quorum * max(0.15, math.sqrt(freedom))
        shift = (strength * bonus + 0.3 * sharp * mixed.nan_to_num(neginf=0))[self.steered]
        mixed = mixed * (1 + 0.4 * sharp) + 0.7 * sharp * self.steered.double()
        words = mixed[self.steered]
        if words.isfinite().any():
            moved = (words + shift).log_softmax(0) + words.logsumexp(0)
            mixed = mixed.masked_scatter(self.steered, moved)
        asked = self.split(prompt)[0]
        reasoning = [None] * (len(prompt) + len(past) - len(asked) - len(own))
        recent = [*asked, *reasoning, *own][-256:]
        for i, token in enumerate(recent[2:]):
            again = recent[i : i + 2] == recent[-2:] and None not in recent[i : i + 3]
            if again and self.starts_word[token]:
                mixed[token] -= 4 * strength * quorum
        frame = self.frame(asked)
        mixed[frame] -= 12 * strength * quorum * self.weights[frame]
        return mixed.log_softmax(0)

    def worst_error(self, prompt, choice, params, siblings_at):
        """`siblings_at(t)` is what the siblings had written when token `t` was drawn."""
        reply, errors = list(choice.token_ids), []
        nuclei = self.oracle.steps(prompt, reply, params, [0, -EDGE, EDGE])
        for t, token in enumerate(reply):
            state = prompt, reply[:t], siblings_at(t), params.extra_args
            expected = (self.step(mixed[t], *state)[token].item() for mixed in nuclei)
            errors.append(min(abs(choice.logprobs[t][token].logprob - e) for e in expected))
        return max(errors)
