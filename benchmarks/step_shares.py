"""Where a decode step's time goes on the CPU, in the offline engine.

    python -m benchmarks.step_shares [INSTRUCT]

Sampling is all that lies between the models' logits and the drawn tokens.
"""

import os
import sys
import time
from collections import Counter
from functools import wraps

from conformative_server.offline import load

BATCHES, NEW_TOKENS = (1, 8, 50), 128


def clock(spent_s, owner, method):
    function = getattr(owner, method)

    @wraps(function)
    def clocked(*args, **kwargs):
        started_s = time.perf_counter()
        result = function(*args, **kwargs)
        spent_s[method] += time.perf_counter() - started_s
        return result

    setattr(owner, method, clocked)


def main(*instruct):
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    llm = load(*instruct)
    from vllm import SamplingParams

    spent_s = Counter()
    (runner,) = llm.collective_rpc(lambda worker: worker.model_runner)
    clock(spent_s, runner, "sample")
    for method in "forward", "compute_logits", "compute_base_logits":
        clock(spent_s, runner.model, method)

    def generate(n, max_tokens):
        params = SamplingParams(n=n, max_tokens=max_tokens, ignore_eos=True)
        llm.chat([{"role": "user", "content": "Write a story."}], params, use_tqdm=False)

    generate(2, 4)
    print("| Requests | Step, ms | Layers | Logits | Sampling | vLLM |\n" + "|---" * 6 + "|")
    for batch in BATCHES:
        spent_s.clear()
        started_s = time.perf_counter()
        generate(batch, NEW_TOKENS)
        total_s = time.perf_counter() - started_s
        logits_s = spent_s["compute_logits"] + spent_s["compute_base_logits"]
        parts_s = [spent_s["forward"], logits_s, spent_s["sample"] - logits_s]
        shares = " | ".join(f"{s / total_s:.1%}" for s in (*parts_s, total_s - sum(parts_s)))
        print(f"| {batch} | {1000 * total_s / NEW_TOKENS:.0f} | {shares} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
