import random
import re
from itertools import product

import pytest

from conformative_server.decoding.roles import Spans

CONTROL = "#"


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("opener", "closer"), [("<a>", "</a>"), ("#a#", "</>"), ("<<a", "a>a")])
def test_a_span_is_found_however_its_markers_are_cut(seed, opener, closer):
    pieces = [CONTROL, *("".join(p) for n in (1, 2, 3) for p in product("</a>x", repeat=n))]
    spans, rng = Spans.of(dict(enumerate(pieces)), [opener], [closer], {0}), random.Random(seed)
    text = "".join(rng.choices([opener, closer, CONTROL, *"</a>x"], k=200))
    read, state, seen = "", 0, set()
    for part in re.split(f"({CONTROL})", text):
        while part:
            piece, part = part[: (size := rng.randint(1, 3))], part[size:]
            read, state = read + piece, spans.after([pieces.index(piece)], state)
            opened, *closed = (
                read.rfind(m) + len(m) if m in read else 0 for m in (opener, closer, CONTROL)
            )
            assert state % 2 == (0 < opened >= max(closed)), read
            seen.add(state % 2)
    assert seen == {0, 1}
