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
        rank = 0
        for token in sorted(set(range(shared)) - set(oracle.control_ids)):
            text = self.tokenizer.decode([token])
            if any(letter.isalpha() for letter in text):
                rank += 1
                self.weights[token] = min(1, max(0, math.log(rank / 300, 2000 / 300)))
                self.frequencies[token] = 1 / rank
                self.starts_word[token] = not text[0].islower()
                self.words[token] = text.strip().lower()
        self.frame = cache(self.frame)
        self.steered = self.starts_word & (self.weights > 0)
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

    def gist(self, tokens, words=25):
        total = self.vectors[list(tokens)[-256:]].sum(0)
        return total / math.sqrt(total @ total + words)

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
        return [token for token in own if self.words.get(token) not in ("story", "user")]

    def frame(self, asked):
        own = {self.words.get(token) for token in Counter(asked) - self.template}
        added = {self.words.get(token) for token in asked} - own
        return [
            token
            for token, word in self.words.items()
            if word in ("prompt", "story")
            or (word in added and (token in self.template or word in ("user", "assistant")))
        ]

    def heading(self, prompt, past, siblings):
        """The heading, and the freedom that the incipit leaves."""
        asked, incipit = self.split(prompt)
        own, topic = self.gist(self.reply(prompt, past)[0]), self.gist(self.topic(asked), 1)
        unit = topic / topic.norm() if topic.any() else topic
        push, pull, apart = torch.zeros(3, len(topic), dtype=torch.float64)
        for sibling in siblings:
            away = 650 * self.gist(self.reply(*sibling)[0]) + 22 * own
            push -= away - (away @ unit) * unit
            aim = 5 * (own.norm() + 0.1) * topic.norm() / math.sqrt(len(topic))
            pull += 550 * (aim - own @ unit) * unit
            apart += self.gist(incipit) - self.gist(self.split(sibling[0])[1])
        count = max(len(siblings), 7)
        freedom = max(0, 1 - (apart / count).norm() / 0.62)
        return (freedom * push + pull + 30 * apart) / count, freedom

    def step(self, mixed, prompt, past, siblings, options):
        """`siblings` holds the prompt and the generated tokens of each."""
        own, age = self.reply(prompt, past)
        if self.oracle.gamma(prompt, past, options | {"gamma": 0}) == 1:  # inside a span
            return mixed
        strength, quorum = options["spread"] * max(0, 1 - age / 256), min(len(siblings) / 7, 1)
        heading, freedom = self.heading(prompt, past, siblings)
        bonus = (self.vectors @ heading).clamp(max=6)
        for token in own[-64:]:
            bonus[token] -= 4.5 * self.weights[token] * quorum
        sharp = strength * quorum * math.sqrt(freedom)
        mixed = mixed * (1 + 0.6 * sharp) + 0.7 * sharp * self.steered.double()
        words = mixed[self.steered]
        if words.isfinite().any():
            moved = words + strength * bonus[self.steered]
            mixed = mixed.masked_scatter(self.steered, moved.log_softmax(0) + words.logsumexp(0))
        recent = own[-256:]
        for i, token in enumerate(recent[2:]):
            if recent[i : i + 2] == recent[-2:] and self.starts_word[token]:
                mixed[token] -= 3 * strength * quorum
        frame = self.frame(self.split(prompt)[0])
        mixed[frame] -= 8 * strength * quorum * self.weights[frame]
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
