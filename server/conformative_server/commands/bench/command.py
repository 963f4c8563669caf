"""Time the pair's server against a Transformers loop and the instruct model served alone."""

import argparse
import json
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from importlib import metadata
from multiprocessing import get_context
from pathlib import Path

from conformative import UserError
from conformative.processes import SERVE, SERVE_PLAIN, unwind_on_signals
from conformative_server import environment
from conformative_server.commands.bench.systems import Loop, Server, System
from conformative_server.commands.bench.workload import CHAT_TURNS, LONG_PROMPT_TOKENS, Cell, Job
from conformative_server.pair.config import DEFAULT_INSTRUCT, PairConfig
from conformative_server.pair.families import default_base
from conformative_server.pair.shape import Shape

USUAL = ["transformers", "single", "pair"]
DRAFTED = ["single+draft", "pair+draft"]
SYSTEMS = [*USUAL, *DRAFTED, "transformers-float32"]
DRAFT_SAMPLING = {"draft_sample_method": "probabilistic", "draft_temperature_scale": 0.8}
QUICK = ["1x128", "8x128", "50x128"]
FULL = [f"{n}x{tokens}" for tokens in (128, 500) for n in (1, 8, 50, 256)]
FULL += ["1x128:long", "8x128:chat"]
SMALL_JOB_TOKENS = 32_768  # A larger job is left to compete for the default cache.
SPARE_TOKENS = 64  # for the last block of a request, which it does not fill
WARM_UPS = (Cell(1, 4), Cell(4, 4))


def main(argv: list[str]) -> int:
    args = parse(argv)
    cells = list(map(Cell.parse, args.cells))
    if args.json and not os.access(args.json.parent, os.W_OK):
        raise UserError(f"--json: cannot write in {args.json.parent}.")
    on_gpu = not environment.prepare().startswith("the CPU")
    device = "cuda" if on_gpu else "cpu"

    from transformers import AutoTokenizer

    from conformative_server.commands.bench.measurement import Contest
    from conformative_server.commands.bench.report import Report
    from conformative_server.commands.bench.roofline import Roofline

    models = [Shape.read(args.instruct), Shape.read(args.base)]
    tokenizer = AutoTokenizer.from_pretrained(args.instruct)
    jobs = {str(cell): cell.job(tokenizer, args.gamma) for cell in cells}
    warm_ups = [cell.job(tokenizer, args.gamma) for cell in WARM_UPS]
    if not on_gpu:
        cached = [*models, Shape.read(args.draft)] if args.draft else models
        args.serve_flags[:0] = room_for([*jobs.values(), *warm_ups], cached, args.dtype)
    contest = Contest(systems(args, device), jobs, warm_ups, args.repeats, args.enough_s, on_gpu)

    # In a child, which gives the GPU back when it ends.
    with ProcessPoolExecutor(1, get_context("spawn")) as child:
        roofline = child.submit(Roofline.measure, device, args.dtype).result()
    limits = {cell: roofline.tokens_per_s(models, job) for cell, job in jobs.items()}
    shown = ("instruct", "base", "base_quantization", "draft", "gamma", "dtype", "serve_flags")
    settings = {name: value for name in shown if (value := getattr(args, name)) not in (None, [])}
    settings |= {name: metadata.version(name) for name in ("vllm", "transformers", "torch")}
    report = Report(settings, roofline, limits, contest)

    unwind_on_signals()
    try:
        contest.hold(lambda news: print(news, file=sys.stderr, flush=True))
    finally:
        if contest.runs:  # What was measured before a failure or Ctrl-C still counts.
            print(report.as_markdown())
            if args.json:
                args.json.write_text(json.dumps(report.as_json(), indent=2) + "\n")
    return 0


def room_for(jobs: list[Job], models: list[Shape], dtype: str) -> list[str]:
    """Flags for no more KV cache than small jobs need, since the servers run side by side."""
    contexts = [(len(job.prompts), job.context + SPARE_TOKENS) for job in jobs]
    if max(num_reqs * context for num_reqs, context in contexts) > SMALL_JOB_TOKENS:
        return []
    size = max((n + 1) * sum(m.request_bytes(context) for m in models) for n, context in contexts)
    size *= 2 if dtype == "float32" else 1
    return [f"--max-model-len={max(c for _, c in contexts)}", f"--kv-cache-memory-bytes={size}"]


def systems(args: argparse.Namespace, device: str) -> list[System]:
    flags = [args.instruct, "--dtype", args.dtype, *args.serve_flags]
    single, pair = [*SERVE_PLAIN, *flags], [*SERVE, *flags, "--base", args.base]
    if args.base_quantization:
        pair += ["--base-quantization", args.base_quantization]
    drafts = {"model": args.draft, "num_speculative_tokens": args.draft_tokens}
    draft = f"--speculative-config={json.dumps(drafts | DRAFT_SAMPLING)}"
    loop = [sys.executable, "-m", f"{__package__}.peer", args.instruct, args.base]
    every = [  # Transformers starts first, so the servers' times leave out the download.
        Loop("transformers", [*loop, args.dtype, device, str(args.limit_s)]),
        Loop("transformers-float32", [*loop, "float32", device, str(args.limit_s)]),
        Server("single", single, mixed=False),
        Server("single+draft", [*single, draft], mixed=False),
        Server("pair", pair, mixed=True),
        Server("pair+draft", [*pair, draft], mixed=True),
    ]
    return [system for system in every if system.name in args.systems]


def parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="conformative bench",
        description=__doc__,
        epilog="Flags after -- go to every server: conformative bench -- --max-num-seqs 64",
    )
    add = parser.add_argument
    add("instruct", nargs="?", default=DEFAULT_INSTRUCT, metavar="INSTRUCT", help="%(default)s")
    add("--base", help="(default: the model that INSTRUCT was tuned from)")
    add("--base-quantization", metavar="METHOD", help="for the pair's server only")
    add("--draft", metavar="MODEL", help="a small model that drafts for the systems named +draft")
    add("--draft-tokens", type=int, default=3, metavar="N", help="at each step (default: 3)")
    add("--gamma", type=float, default=0.5, help="(default: %(default)s)")
    add("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    add(
        "--cells",
        nargs="+",
        default=QUICK,
        metavar="CELL",
        help=f"REQUESTSxTOKENS, with :long for prompts of {LONG_PROMPT_TOKENS} tokens or :chat "
        f"for {CHAT_TURNS} turns (default: {' '.join(QUICK)})",
    )
    add("--full", action="store_const", dest="cells", const=FULL, help=" ".join(FULL))
    usual = f"(default: {' '.join(USUAL)}, or with --draft: single pair+draft)"
    add("--systems", nargs="+", choices=SYSTEMS, help=usual)
    add("--repeats", type=int, default=3, metavar="N", help="most runs of a cell (default: 3)")
    add(
        "--enough",
        dest="enough_s",
        type=float,
        default=20.0,
        metavar="SECONDS",
        help="a system stops repeating a cell after this long on it (default: %(default)g)",
    )
    add(
        "--limit",
        dest="limit_s",
        type=float,
        default=120.0,
        metavar="SECONDS",
        help="Transformers stops a run after this long, and gets a bound (default: %(default)g)",
    )
    add("--json", type=Path, metavar="FILE", help="write every run here too")
    end = argv.index("--") if "--" in argv else len(argv)
    args = parser.parse_args(argv[:end], argparse.Namespace(serve_flags=argv[end + 1 :]))
    if not (args.repeats > 0 and args.enough_s > 0 and args.draft_tokens > 0):
        parser.error("--repeats, --enough and --draft-tokens must be above 0")
    args.systems = args.systems or (["single", "pair+draft"] if args.draft else USUAL)
    if not args.draft and set(args.systems) & set(DRAFTED):
        parser.error("a system with +draft needs --draft MODEL")
    args.base = args.base or default_base(args.instruct)
    PairConfig.parse({"base": args.base, "defaults": {"gamma": args.gamma}})
    return args
