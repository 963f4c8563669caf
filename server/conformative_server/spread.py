"""The mathematics of spread, which steers a prompt's samples apart. Needs only torch.

A text is summed up as a *gist*: a weighted sum of its words' vectors, shrunk to a length below 1.
Each reply is steered to share the prompt's gist with its siblings, and nothing else.
docs/diverse.md says how the constants were chosen.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize

from conformative_server.mixing import mix_

LENGTH = 256  # tokens of a reply, over which the steering fades to nothing
QUORUM = 7  # The mean of fewer siblings is mostly noise, so they steer in proportion.
OPENING = 10  # Tokens count for less after about this many, since the opening sets the subject.
# A gist is about 0.7 long when it has this many rare words.
REPLY_WORDS, PROMPT_WORDS = 1.4, 0.5

# Forces, in nats for a word whose vector is the gist in question.
PUSH = 1500.0  # away from the siblings
SELF_PUSH = 8.0  # away from the reply itself, or it would dwell on the words that siblings leave
PULL = 450.0  # towards the prompt while the reply has too little of it, and away if too much
ANCHOR = 30.0  # towards what sets the reply's incipit apart

AIM = 6.3  # the cosine of a reply's gist with the prompt's, in multiples of a chance one
HEAD_START = 0.1  # a length of gist to aim by, before the reply has one
SETTLED = 0.8  # An incipit this far from its siblings' has done the work of the push.

MAX_BONUS = 6.5  # nats from each of push and pull. With much more, replies are word association.
ECHO, ECHO_LENGTH = 4.0, 64  # nats off a word for each use in the reply's last tokens
LOOP = 4.0  # nats off a word for each time that it has followed the last two tokens
FRAME = 12.0  # nats off the words around the prompt, which lead to talk about the task
SHARPENING = 0.4  # Steering lifts unlikely words. Scaling the logits up wins the fluency back.
WORD_SHARPENING = 0.3  # more of it among the steered words
MIN_SHARPNESS = 0.15  # the share of both that a reply keeps when it only follows its incipit
LIFT = 0.7  # nats for every steered word, which sharpening would lose to "the" and "and"


class Words(NamedTuple):
    vectors: Tensor  # [vocab, width], each as long as its weight
    weights: Tensor  # [vocab] in [0, 1]
    starts_word: Tensor  # [vocab] bool
    is_steered: Tensor  # [vocab], 0 or 1
    unsteered_ids: Tensor
    frame_ids: Tensor  # of the words that may only frame a prompt


class Recent(NamedTuple):
    """The last tokens of each request, the latest last, and -1 for those left out."""

    reply: Tensor  # [num_reqs, length]
    with_prompt: Tensor  # [num_reqs, length]


class Gists(NamedTuple):
    incipit: Tensor  # [num_replies, width]
    whole: Tensor  # [num_replies, width], of the reply so far, incipit included


class Course(NamedTuple):
    push: Tensor  # [num_reqs, width]
    pull: Tensor  # [num_reqs, width]
    quorum: Tensor  # [num_reqs] in [0, 1]
    sharpness: Tensor  # [num_reqs] in [0, 1]


def prompt_gist(
    token_ids: Tensor,  # [num_texts, length], -1 where there is no token
    vectors: Tensor,  # [vocab, width]
) -> Tensor:  # [num_texts, width] float32
    return _gist(token_ids, token_ids >= 0, vectors, PROMPT_WORDS)


def reply_gist(token_ids: Tensor, vectors: Tensor) -> Tensor:
    present = token_ids >= 0
    counts = present * (1 + present.cumsum(1) / OPENING).rsqrt()
    return _gist(token_ids, counts, vectors, REPLY_WORDS)


def course(
    own: Gists,  # one for each request
    group: Gists,
    siblings: Tensor,  # [num_reqs, len(group)] bool
    prompts: Tensor,  # [num_reqs, width] gists
) -> Course:
    """Where each request should head."""
    shares = siblings / siblings.sum(-1, keepdim=True).clamp(min=QUORUM)
    quorum, topic = shares.sum(-1, keepdim=True), normalize(prompts)

    away = PUSH * shares @ group.whole + SELF_PUSH * quorum * own.whole
    push = _dot(away, topic) * topic - away  # which leaves the topic to the pull
    chance = prompts.shape[1] ** -0.5  # the typical cosine of two unrelated vectors
    aim = AIM * chance * (_length(own.whole) + HEAD_START) * _length(prompts)
    pull = PULL * quorum * (aim - _dot(own.whole, topic)) * topic

    apart = quorum * own.incipit - shares @ group.incipit
    freedom = (1 - _length(apart) / SETTLED).clamp(min=0)  # what the incipit leaves to the push
    sharpness = quorum * freedom.sqrt().clamp(min=MIN_SHARPNESS)
    return Course(freedom * push + ANCHOR * apart, pull, quorum[:, 0], sharpness[:, 0])


def steer_(
    scores: Tensor,  # [num_reqs, vocab] float32 logits; -inf where ruled out
    recent: Recent,
    course: Course,
    frames: Tensor,  # [num_reqs, len(frame_ids)] bool, true for the words to hold back
    strength: Tensor,  # [num_reqs]
    words: Words,
) -> None:
    """The numbered steps of docs/diverse.md."""
    force = strength * course.quorum
    # Under one limit, the prompt's words would gain no more than any that the siblings left.
    bonus = word_bonus(scores, course.push, words.vectors, MAX_BONUS)
    bonus += word_bonus(scores, course.pull, words.vectors, MAX_BONUS)
    _damp_echoes_(bonus, recent.reply, words.weights, course.quorum)
    bonus.addcmul_(WORD_SHARPENING * course.sharpness[:, None], scores.nan_to_num(neginf=0))
    sharpness = (strength * course.sharpness)[:, None]
    scores.mul_(1 + SHARPENING * sharpness).addcmul_(LIFT * sharpness, words.is_steered)
    keep = scores.new_ones(len(scores), len(words.unsteered_ids), dtype=torch.bool)
    mix_(scores, bonus, strength, words.unsteered_ids, keep)
    _break_loops_(scores, recent.with_prompt, words.starts_word, force)
    scores[:, words.frame_ids] -= FRAME * force[:, None] * words.weights[words.frame_ids] * frames


def word_bonus(
    scores: Tensor,  # [num_reqs, vocab] float32; -inf where ruled out
    heading: Tensor,  # [num_reqs, width] float32
    vectors: Tensor,  # [vocab, width]
    limit: float,
) -> Tensor:  # [num_reqs, vocab] float32
    """How far each token leads along `heading`, up to `limit`. Finite but unused if ruled out."""
    return (heading.to(vectors.dtype) @ vectors.T).float().clamp_(max=limit)


def _damp_echoes_(bonus: Tensor, token_ids: Tensor, weights: Tensor, quorum: Tensor) -> None:
    """No sibling uses a reply's own words, so without this it would take refuge in them."""
    recent = token_ids[:, -ECHO_LENGTH:]
    ids = recent.clamp(min=0)
    bonus.scatter_add_(1, ids, -ECHO * quorum[:, None] * weights[ids] * (recent >= 0))


def _break_loops_(scores: Tensor, token_ids: Tensor, starts_word: Tensor, force: Tensor) -> None:
    """Sharpened text is prone to copy itself or the prompt, in words of any weight."""
    runs = token_ids.unfold(1, 3, 1)
    again = (runs[..., :2] == token_ids[:, None, -2:]).all(-1) & (runs >= 0).all(-1)
    ids = runs[..., 2].clamp(min=0)
    # Punctuation and a word's later pieces must stay free.
    scores.scatter_add_(1, ids, -LOOP * force[:, None] * (again & starts_word[ids]))


def _gist(token_ids: Tensor, counts: Tensor, vectors: Tensor, num_words: float) -> Tensor:
    ids, counts = token_ids.clamp(min=0), counts.to(vectors.dtype)
    total = embedding_bag(ids, vectors, mode="sum", per_sample_weights=counts).float()
    return total * (_dot(total, total) + num_words).rsqrt()


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1, keepdim=True)


def _length(a: Tensor) -> Tensor:
    return a.norm(dim=-1, keepdim=True)
