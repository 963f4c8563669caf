"""The method, step by step, on Transformers in float64. It shares no code with the product."""

import math
from dataclasses import dataclass, field
from functools import cache
from itertools import takewhile

import torch
from transformers import (
    AutoConfig,
    AutoTokenizer,
    MinPLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
    TypicalLogitsWarper,
)

from tests.server.tiny import auto_class

EDGE = 1e-4  # Rounding may move the edge of a nucleus by this share of its mass.
CLOSE = 2e-4  # in nats: within any test's tolerance, so no other nucleus need be tried


@cache
def tokenizer(name):
    return AutoTokenizer.from_pretrained(name)


@cache
def model(name):
    plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
    auto = auto_class(AutoConfig.from_pretrained(name))
    return auto.from_pretrained(name, dtype=torch.float64, **plain).eval()


@torch.no_grad()
def logits(tower, prompt, reply):
    """[len(reply), vocab]: the logits that each token of the reply was drawn after."""
    return tower(
        torch.tensor([[*prompt, *reply[:-1]]]), logits_to_keep=len(reply), use_cache=False
    ).logits[0]


@dataclass
class Oracle:
    instruct: str
    base: str
    control_ids: tuple = tuple(range(17))  # SmolLM2's special tokens
    text_markers: tuple = ()
    spans: dict = field(default_factory=dict)  # opening id -> closing id
    text_spans: dict = field(default_factory=dict)  # the same, for markers in ordinary tokens
    adapted: object = None  # stands in for the instruct model

    def __post_init__(self):
        self.tokenizer, self.base_tokenizer = tokenizer(self.instruct), tokenizer(self.base)
        (self.line_break,) = self.base_tokenizer.encode("\n")

    def distributions(self, prompt, reply, params, edge=0.0):
        """The log-probabilities at each step of `reply`, [len(reply), vocab].

        With `edge`, the nucleus is that much wider (or narrower, if it is negative).
        """
        step = self.stepper(prompt, reply, params)
        return torch.stack([step(t, edge) for t in range(len(reply))])

    def stepper(self, prompt, reply, params):
        """A function from a step's number and an edge to that step's log-probabilities."""
        options, size = params.extra_args or {}, len(self.tokenizer)
        hidden = set(range(len(self.base_tokenizer), size))
        if options.get("base_context", "plain") == "plain":
            hidden |= set(self.control_ids) - {self.base_tokenizer.eos_token_id}

        def read(ids):
            return [self.line_break if i in hidden else i for i in ids]

        base_prompt = read(prompt)
        if own := options.get("base_prompt"):
            base_prompt = self.base_tokenizer.encode(own)
        elif options.get("base_context", "plain") == "plain":
            for position in self.marked_positions(prompt):
                base_prompt[position] = self.line_break
        i = logits(self.adapted or model(self.instruct), prompt, reply)[:, :size]
        b = logits(model(self.base), base_prompt, read(reply))[:, : len(self.base_tokenizer)]
        unknown = i[:, b.shape[1] :]
        if options.get("base_only"):
            i = b = torch.cat([b, torch.full_like(unknown, -torch.inf)], dim=1)
        else:
            b = torch.cat([b, unknown], dim=1)
        return lambda t, edge: self.step(i[t], b[t], prompt, reply[:t], params, edge)

    def marked_positions(self, prompt):
        """The tokens that hold a character of a text marker."""
        pieces = [self.tokenizer.decode([token]) for token in prompt]
        owners = [position for position, piece in enumerate(pieces) for _ in piece]
        text = "".join(pieces)
        for marker in self.text_markers:
            for start in range(len(text)):
                if text.startswith(marker, start):
                    yield from owners[start : start + len(marker)]

    def step(self, i, b, prompt, past, params, edge):
        options = params.extra_args or {}
        s = process(i.clone(), prompt, past, params)
        if params.temperature == 0:
            return s.log_softmax(0)
        s = s / params.temperature
        gamma = self.gamma(prompt, past, options)
        shift = ((1 - gamma) * (b - i) / params.temperature).nan_to_num(0.0)
        if options.get("mix_before_truncation"):
            return self.xtc(truncate(self.mix(s, shift, options), params, edge), options)
        return self.mix(self.xtc(truncate(s, params, edge), options), shift, options)

    def xtc(self, s, options):
        """The log-probabilities when a coin decides whether the top choices go."""
        probs, chance = s.softmax(0), options.get("xtc_probability", 0)
        likely = (probs >= options.get("xtc_threshold", 0.1)).nonzero()[:, 0].tolist()
        top = sorted(likely, key=lambda token: probs[token])[1:]
        if not chance or {*self.control_ids, self.line_break} & set(top):
            return s.log_softmax(0)
        without = s.index_fill(0, torch.tensor(top, dtype=torch.long), -torch.inf).softmax(0)
        return (chance * without + (1 - chance) * probs).log()

    def gamma(self, prompt, past, options):
        controls = [t for t in (*prompt, *past) if t in self.control_ids]
        inside = bool(controls) and controls[-1] in self.spans
        for opener, closer in self.text_spans.items():
            turn = takewhile(lambda t: t not in self.control_ids, reversed((*prompt, *past)))
            text = self.tokenizer.decode([*turn][::-1])
            inside |= text.rfind(opener) > text.rfind(closer)
        return 1 if inside and not options.get("mix_reasoning") else options.get("gamma", 0.5)

    def mix(self, s, shift, options):
        kept = torch.arange(len(s)) >= len(self.base_tokenizer)
        if options.get("control_tokens", "keep") == "keep":
            kept[list(self.control_ids)] = True
        own = s.log_softmax(0)
        shared = (s + shift).masked_fill(kept, -torch.inf).log_softmax(0)
        shared = (shared + own[~kept].logsumexp(0)).nan_to_num(-torch.inf, neginf=-torch.inf)
        return torch.where(kept, own, shared)

    def worst_error(self, output, params, edge=EDGE):
        """The largest gap between a reported logprob and ours. Infinite outside the valid set."""
        worst = 0.0
        for choice in output.outputs:
            reply = list(choice.token_ids)
            step = self.stepper(output.prompt_token_ids, reply, params)
            for t, token in enumerate(reply):
                reported = choice.logprobs[t][token].logprob
                assert not math.isnan(reported)
                candidates = [step(t, 0)[token].item()]
                if not abs(candidates[0] - reported) < CLOSE:
                    # Any nucleus between the narrowest and the widest is right.
                    candidates += [step(t, other)[token].item() for other in (-edge, edge)]
                candidates = [*filter(math.isfinite, candidates)] or [-math.inf]
                worst = max(worst, min(candidates) - reported, reported - max(candidates))
        return worst


def process(s, prompt, past, params):
    if params.allowed_token_ids:
        allowed = torch.full_like(s, -torch.inf)
        allowed[params.allowed_token_ids] = 0
        s += allowed
    for token, bias in (params.logit_bias or {}).items():
        s[token] += bias
    if len(past) < params.min_tokens:
        s[[2, *params.stop_token_ids]] = -torch.inf
    for token in {*prompt, *past}:
        s[token] *= params.repetition_penalty ** (-1 if s[token] > 0 else 1)
    for token in set(past):
        s[token] -= params.frequency_penalty * past.count(token) + params.presence_penalty
    return s


def truncate(s, params, edge):
    options = params.extra_args or {}
    top_p, typical_p = params.top_p, options.get("typical_p", 1)
    untouched = top_p == typical_p == 1 and params.top_k <= 0 and not params.min_p
    if untouched and options.get("truncate", True):
        top_p = 0.95
    s = s[None]
    if params.min_p:
        s = MinPLogitsWarper(params.min_p * (1 - edge))(None, s)
    if params.top_k > 0:
        s = TopKLogitsWarper(params.top_k)(None, s)
    if top_p + max(edge, 0) < 1:
        s = TopPLogitsWarper(top_p + edge)(None, s)
    if typical_p + max(edge, 0) < 1:
        s = TypicalLogitsWarper(typical_p + edge)(None, s)
    return s[0]
