"""The mathematics of spread, which steers a prompt's samples apart. Needs only torch.

A text is summed up as a *gist*: the sum of its words' vectors, shrunk to a length below 1. Each
reply is steered so that the mean of its siblings' gists would hold the prompt's and nothing else.
docs/diverse.md says how the constants were chosen.
"""

from torch import Tensor
from torch.nn.functional import embedding_bag

LENGTH = 256  # tokens of a reply, over which the steering fades to nothing
PUSH = 350.0  # nats for a word whose vector is the siblings' mean gist
PULL = 0.34  # towards the prompt, as a share of the push
MAX_BONUS = 3.0  # nats
ECHO, ECHO_LENGTH = 3.5, 64  # nats off a word for each use in the reply's last tokens
SHARPENING = 0.27  # Steering lifts unlikely words. Scaling the logits up wins the fluency back.
QUORUM = 7  # The mean of fewer siblings is mostly noise, so they steer in proportion.
# A gist is about 0.7 long when it has this many words.
REPLY_WORDS, PROMPT_WORDS = 25.0, 4.0


def gist(
    token_ids: Tensor,  # [num_texts, length], -1 where there is no token
    vectors: Tensor,  # [vocab, width]
    num_words: float,
) -> Tensor:  # [num_texts, width] float32
    """Each different token counts once."""
    ids = token_ids.sort().values
    first = ids.diff(prepend=ids.new_full((len(ids), 1), -1)) > 0
    total = embedding_bag(
        ids.clamp(min=0), vectors, mode="sum", per_sample_weights=first.to(vectors.dtype)
    ).float()
    return total * (total.square().sum(-1, keepdim=True) + num_words).rsqrt()


def headings(
    siblings: Tensor,  # [num_reqs, num_replies] bool
    replies: Tensor,  # [num_replies, width] gists
    prompts: Tensor,  # [num_reqs, width] gists
) -> tuple[Tensor, Tensor]:  # [num_reqs, width], and [num_reqs] in [0, 1]
    """Where each request should head, and how much of a quorum its siblings make."""
    shares = siblings / siblings.sum(-1, keepdim=True).clamp(min=QUORUM)
    said = shares @ replies.norm(dim=-1, keepdim=True)
    return PUSH * (PULL * said * prompts - shares @ replies), shares.sum(-1)


def word_bonus(
    scores: Tensor,  # [num_reqs, vocab] float32; -inf where ruled out
    heading: Tensor,  # [num_reqs, width] float32
    vectors: Tensor,  # [vocab, width]
    limit: float,
) -> Tensor:  # [num_reqs, vocab] float32
    """How far each token leads along `heading`, up to `limit`. Finite but unused if ruled out."""
    return (heading.to(vectors.dtype) @ vectors.T).float().clamp_(max=limit)


def damp_echoes_(
    bonus: Tensor,  # [num_reqs, vocab]
    token_ids: Tensor,  # [num_reqs, length], the latest last; -1 where there is no token
    weights: Tensor,  # [vocab]
    quorum: Tensor,  # [num_reqs]
) -> None:
    """No sibling uses a reply's own words, so without this it would take refuge in them."""
    recent = token_ids[:, -ECHO_LENGTH:]
    ids = recent.clamp(min=0)
    bonus.scatter_add_(1, ids, -ECHO * quorum[:, None] * weights[ids] * (recent >= 0))
