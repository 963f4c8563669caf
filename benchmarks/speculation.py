"""What a draft model gains, for the pair and for the instruct model alone, over HTTP.

The servers run one after another, so that a large pair fits in memory.
"""

import argparse
import asyncio
import json
import sys
import time

from transformers import AutoTokenizer

from benchmarks.harness import Server
from conformative.processes import SERVE
from conformative_server import environment
from conformative_server.commands.bench.streaming import stream
from conformative_server.commands.bench.workload import Cell
from conformative_server.commands.tables import markdown

PLAIN = (sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", "--generation-config=vllm")


def measure(server, job, mixed):
    def drafts():
        kinds = "accepted_tokens", "draft_tokens"
        return [server.metric(f"vllm:spec_decode_num_{kind}_total") for kind in kinds]

    before, started_s = drafts(), time.perf_counter()
    replies = asyncio.run(stream(server.url, job, mixed))
    speed = sum(len(reply.token_ids) for reply in replies) / (time.perf_counter() - started_s)
    accepted, proposed = (now - then for now, then in zip(drafts(), before, strict=True))
    return f"{speed:.2f}" + (f" ({accepted / proposed:.0%} accepted)" if proposed else "")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("instruct", nargs="?", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=3, help="drafted at each step")
    parser.add_argument("--cells", nargs="+", type=Cell.parse, default=[Cell(1, 128), Cell(4, 64)])
    args = parser.parse_args()
    environment.prepare()
    tokenizer = AutoTokenizer.from_pretrained(args.instruct)
    drafts = {"model": args.draft, "num_speculative_tokens": args.tokens}
    drafts["draft_sample_method"] = "probabilistic"
    flags = [args.instruct, "--max-model-len=512", f"--kv-cache-memory-bytes={2**30}"]

    rows = []
    for name, command in {"pair": SERVE, "single": PLAIN}.items():
        for more in [], [f"--speculative-config={json.dumps(drafts)}"]:
            row, mixed = {"System": name + " with the draft" * len(more)}, name == "pair"
            with Server(*flags, *more, command=command) as server:
                measure(server, Cell(1, 4).job(tokenizer, 0.5), mixed)
                for cell in args.cells:
                    row[f"{cell}, tokens/s"] = measure(server, cell.job(tokenizer, 0.5), mixed)
            print(row, file=sys.stderr)
            rows.append(row)
    print(markdown(rows))


if __name__ == "__main__":
    main()
