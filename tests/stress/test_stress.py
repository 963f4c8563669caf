"""The default pair under overload, bad requests and a crash. Each test starts its own server.

    STRESS_SCALE=1 pytest -m extended -s tests/stress

STRESS_SCALE is a share of the full size, STRESS_SEED seeds the bad requests, and STRESS_FLAGS go
to `conformative serve`. `tests/server/api/test_faults.py` runs short versions on a tiny pair.
"""

import asyncio
import os
import shlex
from statistics import median

import pytest

from benchmarks.harness import Server
from tests.stress.crash import crash
from tests.stress.fuzz import fuzz, hostile_cases, malformed_cases
from tests.stress.soak import EXPECTED, soak

pytestmark = pytest.mark.extended

SCALE = float(os.environ.get("STRESS_SCALE", "0.1"))
SEED = int(os.environ.get("STRESS_SEED", "0"))
FLAGS = shlex.split(os.environ.get("STRESS_FLAGS", ""))
CAPACITY = 32
MAX_GROWTH = 0.03


def test_a_long_overload_gets_no_5xx_hangs_nothing_and_leaks_no_memory():
    limits = f"--max-num-seqs={CAPACITY}", f"--max-num-queued-reqs={2 * CAPACITY}"
    with Server(*FLAGS, *limits) as server:
        outcomes, memory_mb = asyncio.run(soak(server, CAPACITY, duration_s=SCALE * 15 * 60))
        assert server.is_healthy() and server.becomes_idle()
    size = len(memory_mb)
    quarters = [median(memory_mb[i * size // 4 : (i + 1) * size // 4]) for i in range(4)]
    print(f"{outcomes.total()} requests: {dict(outcomes.most_common())}")
    print(f"Median MiB in each quarter: {[round(quarter) for quarter in quarters]}")
    assert {"completed", "streamed", "HTTP 429"} <= outcomes.keys() <= EXPECTED
    assert quarters[3] / quarters[1] - 1 < MAX_GROWTH  # The first quarter fills the caches.


def test_bad_requests_get_no_5xx_and_change_no_later_answer():
    count = round(SCALE * 5000)
    with Server(*FLAGS, "--expose-base", "--max-model-len=256") as server:
        cases = [*malformed_cases(server, count, SEED), *hostile_cases(count // 5, SEED)]
        statuses, faults = fuzz(server, cases)
    print(f"Statuses: {dict(sorted(statuses.items()))}")
    assert not faults, "\n".join(faults)
    assert statuses[200] and statuses[400]


def test_a_killed_engine_and_a_restart_lose_no_sample(tmp_path):
    with Server(*FLAGS) as server:
        outcome = crash(server, tmp_path, num_prompts=8, n=max(8, round(SCALE * 25)))
    print(outcome)
    assert (outcome.num_lost, outcome.num_duplicates, outcome.num_orphans) == (0, 0, 0)
    assert (outcome.server_status, outcome.client_status) == (1, 0)
