import math

import numpy as np
import pytest

from conformative_server.decoding.choice import FIDELITY, LIKELIHOOD, choose


def slowly(openings, logprobs, avoided, count, request):
    asked, *texts = (
        {f" {x} "[i : i + 3] for i in range(len(x))} for x in (request, *openings, *avoided)
    )

    def dot(a, b):
        return sum(math.log((len(texts) + 1) / sum(t in x for x in texts)) ** 2 for t in a & b)

    def worth(i):
        others = [texts[k] for k in kept] + texts[len(openings) :]
        cosines = (
            dot(texts[i], x) / math.sqrt(dot(texts[i], texts[i]) * dot(x, x)) for x in others
        )
        taken_up = asked & texts[i] & set().union(*texts[:i], *texts[i + 1 :])
        merit = LIKELIHOOD * logprobs[i] + FIDELITY * len(taken_up) / len(asked)
        return merit - max(cosines, default=0)

    kept = []
    while len(kept) < count:
        kept.append(max((i for i in range(len(openings)) if i not in kept), key=worth))
    return sorted(kept)


@pytest.mark.parametrize("seed", range(5))
def test_it_agrees_with_the_definition(seed):
    random = np.random.default_rng(seed)
    texts = ["".join(random.choice([*"abc"], random.integers(1, 12))) for _ in range(16)]
    case = texts[:12], -3 * random.random(12), texts[12 : 12 + seed], 5, texts[-1] + texts[0]
    assert choose(*case)[0] == slowly(*case)


def test_neither_a_shared_preamble_nor_letter_case_misleads_it():
    answers = "Switzerland", "switzerland", "Norway", "Greece"
    openings = [f"Certainly! Here is one of the countries in Europe: {a}" for a in answers]
    assert choose(openings, [-0.1, -0.2, -2, -2], [], 3)[0] == [0, 2, 3]


def test_it_prefers_openings_on_the_subject_but_not_one_that_reads_the_request_back():
    request = "Tell me a joke about penguins"
    openings = ["Why did the cow cross?", "Two penguins meet.", "How do penguins fly?", request]
    assert choose(openings, [-1, -1.1, -1.1, -1.2], [], 1)[0] == [0]
    assert choose(openings, [-1, -1.1, -1.1, -1.2], [], 1, request)[0] in ([1], [2])


def test_it_needs_no_spaces():
    openings = ["灯塔的守望者收到一封信", "灯塔的守望者收到了一封信", "雨夜里火车停在桥上"]
    assert choose(openings, [-1, -1.1, -3], [], 2)[0] == [0, 2]


def test_it_says_when_it_had_to_keep_a_repeat():
    assert choose(["red", "red", "blue"], [-1, -2, -3], [], 2) == ([0, 2], False)
    assert choose(["red", "red", "blue"], [-1, -2, -3], ["blue"], 2) == ([0, 1], True)


def test_an_empty_reply_is_kept_last():
    assert choose(["\n", "red", "blue"], [0, -3, -3], [""], 2)[0] == [1, 2]
    assert choose(["", ""], [0, 0], [], 1) == ([0], True)
