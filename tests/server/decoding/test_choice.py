import math

import numpy as np
import pytest

from conformative_server.decoding.choice import LIKELIHOOD, choose


def slowly(openings, logprobs, avoided, count):
    texts = [{f" {x} "[i : i + 3] for i in range(len(x))} for x in (*openings, *avoided)]

    def dot(a, b):
        return sum(math.log((len(texts) + 1) / sum(t in x for x in texts)) ** 2 for t in a & b)

    def worth(i):
        others = [texts[k] for k in kept] + texts[len(openings) :]
        cosines = (
            dot(texts[i], x) / math.sqrt(dot(texts[i], texts[i]) * dot(x, x)) for x in others
        )
        return LIKELIHOOD * logprobs[i] - max(cosines, default=0)

    kept = []
    while len(kept) < count:
        kept.append(max((i for i in range(len(openings)) if i not in kept), key=worth))
    return sorted(kept)


@pytest.mark.parametrize("seed", range(5))
def test_it_agrees_with_the_definition(seed):
    random = np.random.default_rng(seed)
    texts = ["".join(random.choice([*"abc"], random.integers(1, 12))) for _ in range(16)]
    case = texts[:12], -3 * random.random(12), texts[12 : 12 + seed], 5
    assert choose(*case)[0] == slowly(*case)


def test_neither_a_shared_preamble_nor_letter_case_misleads_it():
    answers = "Switzerland", "switzerland", "Norway", "Greece"
    openings = [f"Certainly! Here is one of the countries in Europe: {a}" for a in answers]
    assert choose(openings, [-0.1, -0.2, -2, -2], [], 3)[0] == [0, 2, 3]


def test_it_needs_no_spaces():
    openings = ["灯塔的守望者收到一封信", "灯塔的守望者收到了一封信", "雨夜里火车停在桥上"]
    assert choose(openings, [-1, -1.1, -3], [], 2)[0] == [0, 2]


def test_it_says_when_it_had_to_keep_a_repeat():
    assert choose(["red", "red", "blue"], [-1, -2, -3], [], 2) == ([0, 2], False)
    assert choose(["red", "red", "blue"], [-1, -2, -3], ["blue"], 2) == ([0, 1], True)


def test_an_empty_reply_is_kept_last():
    assert choose(["\n", "red", "blue"], [0, -3, -3], [""], 2)[0] == [1, 2]
    assert choose(["", ""], [0, 0], [], 1) == ([0], True)
